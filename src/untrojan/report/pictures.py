"""Images and triggers as PNG."""

import base64
import io

import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from untrojan.results.scan import Finding
from untrojan.results.trace import Shown
from untrojan.triggers import Patch, RoamingPatch

SOFTWARE = "untrojan"
_CLOSE_UP = 64  # pixels


def png(layers: Tensor) -> bytes:
    """[1 to 4, H, W] in [0, 1]: grey or RGB, with or without opacity."""
    pixels = (layers.detach().cpu().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).squeeze(2)
    file, signature = io.BytesIO(), PngInfo()
    signature.add_text("Software", SOFTWARE)
    Image.fromarray(pixels.numpy()).save(file, "PNG", pnginfo=signature)
    return file.getvalue()


def data_url(content: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(content).decode()


def spotlit(shown: Shown) -> bytes:
    """Dimmed, but for the place of its trigger and a little around it."""
    if shown.place is None:
        return png(shown.pixels)
    reach = max(1, shown.place.shape[-1] // 48)
    return png(shown.pixels * (0.35 + 0.65 * torch.max_pool2d(shown.place, 2 * reach + 1, 1, reach)))


def close_up(finding: Finding) -> Tensor:
    """A square of the first triggered image: around the trigger's largest piece, or the middle for one on all of it."""
    assert finding.footprint
    triggered, change = finding.examples[0].triggered, (finding.examples[0].triggered - finding.examples[0].clean).abs()
    left, top, wide, tall = finding.footprint.box
    if finding.backdoor and isinstance(finding.backdoor.trigger, RoamingPatch):  # its box says nothing of the place
        top, left = change.sum(0).nonzero().amin(0).tolist() if change.any() else (0, 0)
    height, width = triggered.shape[1:]
    side = max(wide, tall) * 3 // 2 + 4
    side = min(side if side <= max(height, width) else _CLOSE_UP, height, width)
    top, left = (
        min(max(start + (length - side) // 2, 0), whole - side)
        for start, length, whole in ((top, tall, height), (left, wide, width))
    )
    return triggered[:, top : top + side, left : left + side]


def is_exact(finding: Finding) -> bool:
    """Whether the picture of this trigger is the trigger itself, fit for --trigger."""
    return finding.backdoor is not None and type(finding.backdoor.trigger) is Patch


def trigger_png(finding: Finding) -> bytes:
    """A patch on a transparent canvas; of any other trigger, its change to one image, amplified around grey."""
    if finding.backdoor and is_exact(finding):
        pattern, mask = finding.backdoor.trigger.tensors().values()
        return png(torch.cat([pattern[0].expand(3, -1, -1), mask[0]]))
    change = finding.examples[0].triggered - finding.examples[0].clean
    return png(0.5 + change / (2 * change.abs().max() + 1e-9))
