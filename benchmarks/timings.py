"""Speed and memory: python -m benchmarks.timings [SECTION...]

Sections: peers, classes, overhead, folders, commands.
"""

import copy
import io
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from PIL import Image
from torch import nn

import untrojan
from benchmarks import common
from benchmarks.cases import Case, built, panel
from benchmarks.detectors import RESNET_18, VIT_BASE, VIT_TINY, public_scan, run_baseline
from untrojan.core import files
from untrojan.core.seeding import seeded
from untrojan.models.classifier import Classifier
from untrojan.models.outputs import Logits
from untrojan.report.pictures import png

_COMMANDS = ("scan", "explain", "repair", "evaluate")


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _pair(data: str) -> list[Case]:
    """A clean and a backdoored model of the first paper's network."""
    return built(f"reporting-cnn-{data}-(none-split=0.7|patch.*size=6)-0")


def _mithridatium(model: Classifier, data: str) -> float:
    from mithridatium.defenses.mmbd import run_mmbd
    from mithridatium.utils import get_preprocess_config

    network = Logits(nn.Identity(), model.network, model.origin.output)  # it takes no tuple of outputs
    network.num_classes = model.classes
    with redirect_stdout(io.StringIO()):
        return seconds(lambda: run_mmbd(network, get_preprocess_config(data)))


def _ours_and_theirs(case: Case, peer: str) -> list[float]:
    model = case.load()
    untrojan.scan(model, case.images, effort="quick")  # lazy imports are not the scan's time
    ours = seconds(lambda: untrojan.scan(case.load(), case.images))
    if peer == "mithridatium":
        return [ours, _mithridatium(model, case.data)]
    return [ours, run_baseline(peer, model, case.images)["seconds"]]


def peers() -> None:
    rows = []
    for peer, name, cases in (
        ("mithridatium", "Two-conv CNN, 10 classes", _pair("cifar10")),
        ("mithridatium", "ResNet-20 and WRN-16-1, 10 classes", panel("resnet20|nad-grid")),
        ("MM-BD", "Two-conv CNN, 10 classes", _pair("cifar10")),
        ("MM-BD", "Two-conv CNN, 43 classes", _pair("gtsrb")),
        ("Neural Cleanse", "Two-conv CNN, 10 classes", _pair("cifar10")),
    ):
        times = [common.cached(f"timings/{peer}-{case.name}", partial(_ours_and_theirs, case, peer)) for case in cases]
        ours, theirs = map(mean, zip(*times, strict=True))
        rows.append((peer, name, f"{theirs:.1f} s", f"{ours:.1f} s", f"{theirs / ours:.1f}"))
    common.table(("Peer", "Models", "Peer's time", "Default scan", "Ratio"), rows)


def _widened(network: nn.Module) -> nn.Module:
    """With 1,000 classes: the trained head's rows, repeated with noise."""
    wide = copy.deepcopy(network).cpu()
    name, head = [(name, layer) for name, layer in wide.named_modules() if isinstance(layer, nn.Linear)][-1]
    with seeded(0):
        wide.set_submodule(name, layer := nn.Linear(head.in_features, 1000))
        layer.weight.data = head.weight.repeat(100, 1) + 0.3 * head.weight.std() * torch.randn_like(layer.weight)
    return wide


def classes() -> None:
    rows = []
    for case in panel("resnet20|nad-grid"):
        network, options = case.load().network, {key: value for key, value in case.options.items() if key != "arch"}
        few, many = (untrojan.scan(one, case.images, **options).seconds for one in (network, _widened(network)))
        rows.append((case.name, f"{few:.1f} s", f"{many:.1f} s", f"{many / few:.2f}"))
    common.table(("Backbone", "10 classes", "1,000 classes", "Ratio"), rows)


def _bare_seconds(model: Classifier, forward: int, gradient: int) -> float:
    """What the model as loaded needs for so many passes, in full batches."""
    batch = torch.rand(model.batch, *model.geometry.shape, device=model.device)
    backward = batch.clone().requires_grad_()
    works = (lambda: model.model(batch), lambda: model.model(backward).sum().backward())
    one_forward, one_gradient = (min(seconds(work) for _ in range(3)) / len(batch) for work in works)
    return forward * one_forward + gradient * one_gradient


def overhead() -> None:
    scans = [
        (case.name, model := case.load(), untrojan.scan(model, case.images).model_dump())
        for case in panel("resnet20|resnet56|ibau-badnets-cifar10")
    ]
    scans += [(name, untrojan.load(name), public_scan(name)) for name in (RESNET_18, VIT_TINY, VIT_BASE)]
    rows = []
    for name, model, result in scans:
        bare = _bare_seconds(model, **result["passes"])
        rows.append((name, f"{result['seconds']:.0f} s", f"{bare:.0f} s", f"{result['seconds'] / bare:.2f}"))
    common.table(("Model", "Scan", "The bare model's passes", "Ratio"), rows)


def folders() -> None:
    case, rows = _pair("cifar10")[0], []
    pixels = common.images("cifar10", "test", case.load().geometry).pixels
    with tempfile.TemporaryDirectory() as folder:
        for start, stop in ((0, 2000), (2000, 20_000)):
            for number in range(start, stop):
                (Path(folder) / f"{number}.png").write_bytes(png(pixels[number % len(pixels)]))
            run = common.fresh_process("scan", case.path, "--images", folder)
            rows.append((stop, f"{run['wall_seconds']:.1f} s", f"{run['peak_gb']:.2f} GB"))
    common.table(("Images in the folder", "Time", "Peak memory"), rows)


def _cell(run: dict) -> str:
    """Python's time is the call's own, as the result records it; the command line's adds starting up."""
    return f"{run['seconds']:.1f} / {run['wall_seconds']:.1f} s, {run['peak_gb']:.1f} GB"


def _timed(name: str, command: str, *arguments: object) -> str:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.safetensors" if Path(str(arguments[0])).is_file() else "out")
        more = ["--out", out] * (command == "repair")
        return _cell(
            common.cached(f"timings/{command}-{name}", partial(common.fresh_process, command, *arguments, *more))
        )


def _square_trigger(side: int) -> list[object]:
    """`explain` and `repair` have nothing to do on a clean model unless they are given a trigger."""
    picture, path = Image.new("RGBA", (side, side)), common.CACHE / f"square-{side}.png"
    picture.paste("white", (side * 6 // 7, side * 6 // 7, side, side))
    picture.save(path)
    return ["--trigger", path, "--target=0"]


@contextmanager
def _twenty_photos() -> Iterator[str]:
    """Enough to fill one batch on each side, which is what sets the peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        for photo in sorted(common.images_path("photos").iterdir())[:20]:
            files.write(Path(folder, photo.name), photo.read_bytes())
        yield folder


def _row(name: str, arguments: list, trigger: list[object], effort: str) -> list[str]:
    extras = {"scan": [f"--effort={effort}"], "evaluate": trigger}
    both = [*extras["scan"], *trigger]
    return [name, *(_timed(name, command, *arguments, *extras.get(command, both)) for command in _COMMANDS)]


def commands() -> None:
    """On a CPU the 224 px models run with `quick`, and ViT-B/16 is not repaired, which would take hours."""
    photos, large, on_gpu = common.images_path("photos"), _square_trigger(224), torch.cuda.is_available()
    effort = "standard" if on_gpu else "quick"
    rows = [
        _row("Two-conv CNN", _pair("cifar10")[1].arguments, [], "standard"),
        _row("ResNet-20", panel("resnet20")[0].arguments, _square_trigger(32), "standard"),
        _row("ResNet-18", [RESNET_18, "--images", photos], large, effort),
        _row("ViT-Tiny", [VIT_TINY, "--images", photos], large, effort),
    ]
    if on_gpu:
        rows.append(_row("ViT-B", [VIT_BASE, "--images", photos], large, effort))
    else:
        with _twenty_photos() as few:
            explained = _timed("ViT-B, 20 images", "explain", VIT_BASE, "--images", few, *large)
            evaluated = _timed("ViT-B, 20 images", "evaluate", VIT_BASE, "--images", few, *large)
        rows.append(["ViT-B", _cell(public_scan(VIT_BASE)), explained, "not run", evaluated])
    common.table(("Model", *_COMMANDS), rows)


if __name__ == "__main__":
    sections = {one.__name__: one for one in (peers, classes, overhead, folders, commands)}
    for section in sys.argv[1:] or sections:
        sections[section]()
