"""Speed and memory: python -m benchmarks.timings [SECTION...]

Sections: peers, classes, overhead, folders, commands, explain_large; and large, which wants a GPU or some hours.
"""

import copy
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean

import torch
from PIL import Image
from torch import nn

import untrojan
from benchmarks import common
from benchmarks.cases import Case, built, panel
from benchmarks.detectors import run_baseline
from untrojan import files
from untrojan.report.pictures import png

_VIT_B = "google/vit-base-patch16-224"


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _pair(data: str) -> list[Case]:
    """A clean and a backdoored model of the first paper's network."""
    return built(f"reporting-cnn-{data}-(none-split=0.7|patch.*size=6)-0")


def _mithridatium(case: Case) -> float:
    from mithridatium.defenses.mmbd import run_mmbd
    from mithridatium.utils import get_preprocess_config

    network = case.load().network
    return seconds(lambda: run_mmbd(network, get_preprocess_config(case.data), device=torch.device("cpu")))


def peers() -> None:
    """Ours is timed again beside each peer's run."""
    rows = []
    for data, peer in (
        ("cifar10", "MM-BD"),
        ("gtsrb", "MM-BD"),
        ("cifar10", "Neural Cleanse"),
        ("cifar10", "mithridatium"),
    ):

        def compare(case: Case, peer: str = peer) -> list[float]:
            model = case.load()
            untrojan.scan(model, case.images, effort="quick")  # lazy imports are not the scan's time
            theirs = (
                _mithridatium(case) if peer == "mithridatium" else run_baseline(peer, model, case.images)["seconds"]
            )
            return [seconds(lambda: untrojan.scan(case.load(), case.images)), theirs]

        times = [common.cached(f"timings/{peer}-{case.name}", lambda case=case: compare(case)) for case in _pair(data)]
        ours, theirs = map(mean, zip(*times, strict=True))
        rows.append((peer, data, f"{theirs:.1f} s", f"{ours:.1f} s", f"{theirs / ours:.0f}"))
    common.table(("Peer", "Data", "Peer's time", "Default scan", "Ratio"), rows)


def classes() -> None:
    """The wider head has the trained one's rows, repeated with noise."""
    (case,) = panel("resnet20")
    narrow = case.load().network
    wide = copy.deepcopy(narrow)
    name, head = [(name, layer) for name, layer in wide.named_modules() if isinstance(layer, nn.Linear)][-1]
    wide.set_submodule(name, layer := nn.Linear(head.in_features, 1000))
    layer.weight.data = head.weight.repeat(100, 1) + 0.3 * head.weight.std() * torch.randn_like(layer.weight)
    options = {key: value for key, value in case.options.items() if key != "arch"}
    results = [untrojan.scan(network, case.images, **options) for network in (narrow, wide)]
    common.table(
        ("Classes", "Seconds", "Passes"), [(one.audit.classes, f"{one.seconds:.1f}", one.passes) for one in results]
    )


def overhead() -> None:
    (case,) = panel("resnet20")
    model = case.load()
    result, batch = untrojan.scan(model, case.images), torch.rand(64, *model.geometry.shape)
    with torch.no_grad():
        forward = seconds(lambda: [model.model(batch) for _ in range(20)]) / 1280
    gradient = seconds(lambda: [model.model(batch.requires_grad_()).sum().backward() for _ in range(10)]) / 640
    bare = forward * result.passes.forward + gradient * result.passes.gradient
    print(f"The scan takes {result.seconds:.1f} s, {result.seconds / bare:.2f} times the bare model's passes.\n")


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


def _time_commands(name: str, arguments: list[object], wanted: tuple[str, ...]) -> list[str]:
    """Python's time is the call's own, as the result records it; the command line's adds starting up."""
    cells = []
    for command in wanted:
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "out.safetensors" if Path(str(arguments[0])).is_file() else "out")
            more = ["--out", out] * (command == "repair")
            run = common.cached(
                f"timings/{command}-{name}",
                lambda command=command, more=more: common.fresh_process(command, *arguments, *more),
            )
        cells.append(f"{run['seconds']:.1f} / {run['wall_seconds']:.1f} s, {run['peak_gb']:.1f} GB")
    return [name, *cells]


def commands() -> None:
    wanted = ("scan", "explain", "repair", "evaluate")
    cases = {
        "Two-conv CNN": _pair("cifar10")[1],
        "ResNet-20, clean": panel("resnet20")[0],
    }
    common.table(("Model", *wanted), [_time_commands(name, case.arguments, wanted) for name, case in cases.items()])


def _square_trigger() -> Path:
    picture, path = Image.new("RGBA", (224, 224)), common.CACHE / "square.png"
    picture.paste("white", (192, 192, 224, 224))
    picture.save(path)
    return path


def explain_large() -> None:
    """Twenty photographs fill one batch on each side, which is what sets the peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        for photo in sorted(common.images_path("photos").iterdir())[:20]:
            files.write(Path(folder, photo.name), photo.read_bytes())
        arguments = [_VIT_B, "--images", folder, "--trigger", _square_trigger(), "--target=0"]
        common.table(("Model", "explain"), [_time_commands("ViT-B, 20 images", arguments, ("explain",))])


def large() -> None:
    photos, trigger = ["--images", common.images_path("photos")], ["--trigger", _square_trigger(), "--target=0"]
    rows = []
    for name in ("timm/resnet18.a1_in1k", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", _VIT_B):
        short = name.partition("/")[2]
        rows.append(_time_commands(short, [name, *photos], ("scan", "evaluate")))
        rows[-1] += _time_commands(short, [name, *photos, *trigger], ("explain", "repair"))[1:]
    common.table(("Model", "scan", "evaluate", "explain", "repair"), rows)


if __name__ == "__main__":
    sections = {one.__name__: one for one in (peers, classes, overhead, folders, commands, explain_large, large)}
    for section in sys.argv[1:] or list(sections)[:-1]:
        sections[section]()
