"""Giving the target class its share back. Unlearning also lowers it on clean images, except on those trained on."""

import torch

from untrojan.inversion.subject import Sample
from untrojan.models.classifier import Classifier

_SHIFTS = 41  # tried, from none to twice the logits' usual spread
_SOFTNESS = 0.35  # of that spread, so that more images count than the few at the class's border


@torch.no_grad()
def rebalance(draft: Classifier, unseen: Sample, targets: list[int]) -> None:
    """Raise each target's bias in the head, until it is as likely on these images as the original found it."""
    head = (draft.network.get_submodule(name) for name in draft.readable_layers[-1:])
    bias = next((one for layer in head for one in layer.parameters() if one.ndim == 1), None)
    if bias is None or max(len(bias), 2) != draft.classes:
        return
    logits, spread = draft(unseen.pixels), unseen.logits.std(1).mean()
    shifts = torch.linspace(0, 2, _SHIFTS) * spread
    for target in targets:
        shifted = logits + shifts[:, None, None] * (torch.arange(draft.classes) == target)
        now, was = ((one / (_SOFTNESS * spread)).softmax(-1)[..., target].mean(-1) for one in (shifted, unseen.logits))
        shift = shifts.gather(0, (now - was).abs().argmin(0, keepdim=True))
        # A head of one output says how much likelier the second class is than the first.
        bias.add_(shift * (torch.arange(len(bias)) == target if len(bias) > 1 else 2 * target - 1))
