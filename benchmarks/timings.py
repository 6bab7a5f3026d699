"""Speed and memory: python -m benchmarks.timings [SECTION...]

Sections: vit_base, vit_base_repair, cores, formats, classes, folders, commands.
"""

import copy
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import nn

import untrojan
from benchmarks import common
from benchmarks.cases import Case, built, fine_tuned, panel
from benchmarks.detectors import RESNET_18, VIT_BASE, VIT_TINY, public_scan
from benchmarks.repair import COST_AND_OUTCOME, by_command_line, cost_and_outcome
from untrojan.core import files
from untrojan.core.seeding import seeded
from untrojan.models.classifier import Classifier
from untrojan.report.pictures import png

_COMMANDS = ("scan", "explain", "repair", "evaluate")


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def timed(name: str, command: str, *arguments: object, **environment: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.safetensors" if Path(str(arguments[0])).is_file() else "out")
        run = partial(common.fresh_process, command, *arguments, *["--out", out] * (command == "repair"), **environment)
        return common.cached(f"timings/{command}-{name}", run)


def _small_cnn() -> Case:
    return built("general/unseen-cnn-cifar10-trojannn")[0]


def _passes(result: dict) -> str:
    return "{forward:,} / {gradient:,}".format(**result["passes"])


def vit_base() -> None:
    runs = [(case.name, case.targets, timed(case.name, "scan", *case.arguments)) for case in fine_tuned("vit-base")]
    model, rows = untrojan.load(VIT_BASE), []
    with torch.no_grad():
        one_pass = min(seconds(partial(model.model, model.sample(16))) for _ in range(2)) / 16
    for name, targets, result in (*runs, (VIT_BASE, [], public_scan(VIT_BASE))):
        found = [finding["target"] for finding in result["findings"]]
        rows.append((name, targets, found, _cell(result), f"{result['seconds'] / one_pass:,.0f}"))
    common.table(("Model", "Target", "Found", "Scan", "In plain forward passes"), rows)


def vit_base_repair() -> None:
    (case,) = fine_tuned("^timing-010")
    run = common.cached("timings/repair-vit-base", partial(by_command_line, case, "--effort=quick"))
    common.table(COST_AND_OUTCOME, [cost_and_outcome(run)])


def cores() -> None:
    """On an idle machine."""
    rows = []
    for case in fine_tuned("^timing-00[06]"):
        one, two = (
            timed(f"{case.name}-{count}", "scan", *case.arguments, OMP_NUM_THREADS=count, MKL_NUM_THREADS=count)
            for count in "12"
        )
        rows.append((case.name, _cell(one), _cell(two), f"{one['seconds'] / two['seconds']:.2f}"))
    common.table(("Model", "One thread", "Two", "Ratio"), rows)


def _as_onnx(model: Classifier, folder: Path) -> Path:
    batch = {"input_names": ["pixels"], "dynamic_axes": {"pixels": {0: "batch"}}}
    torch.onnx.export(model.network, (model.sample(2),), folder / "model.onnx", dynamo=False, **batch)
    return folder / "model.onnx"


def _as_keras(model: Classifier, folder: Path) -> Path:
    """Keras's own MobileNetV2, with the weights of timm's."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    shape = (*model.geometry.shape[1:], 3)
    twin = keras.applications.MobileNetV2(shape, weights=None, classes=model.classes, classifier_activation=None)
    weights = [one for one in model.network.state_dict().values() if one.ndim]
    for variable, weight in zip(twin.weights, weights, strict=True):
        order = {1: (0,), 2: (1, 0), 4: (2, 3, 0, 1) if "depthwise" in variable.path else (2, 3, 1, 0)}[weight.ndim]
        variable.assign(weight.permute(order) - (1e-3 - 1e-5) * ("variance" in variable.path))  # the epsilons differ
    twin.save(folder / "model.keras")
    return folder / "model.keras"


def formats() -> None:
    rows = []
    for pattern, export in (("^timing-000", _as_onnx), ("^timing-006", _as_onnx), ("^test-032", _as_keras)):
        case = fine_tuned(pattern)[0]
        model, native = case.load(), timed(case.name, "scan", *case.arguments)
        fed = [f"--{name}={','.join(map(str, getattr(model.preprocessing, name)))}" for name in ("mean", "std")]
        with tempfile.TemporaryDirectory() as folder:
            file = export(model, Path(folder))
            other = timed(case.name + file.suffix, "scan", file, "--images", case.images, *fed)
        cells = (f"{one['seconds']:.1f} s, {_passes(one)} passes" for one in (native, other))
        rows.append((case.name, file.suffix, *cells, f"{other['seconds'] / native['seconds']:.2f}"))
    common.table(("Model", "Format", "From its timm folder", "In that format", "Ratio"), rows)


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
    for case in [*panel("resnet20"), *fine_tuned("^test-(023|042)")]:
        network, fed = (model := case.load()).network, model.preprocessing
        options = {"mean": fed.mean, "std": fed.std, "size": model.geometry.shape[1]}
        few, many = (untrojan.scan(one, case.images, **options).seconds for one in (network, _widened(network)))
        rows.append((case.name, f"{few:.1f} s", f"{many:.1f} s", f"{many / few:.2f}"))
    common.table(("Backbone", "10 classes", "1,000 classes", "Ratio"), rows)


def folders() -> None:
    case, rows = _small_cnn(), []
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


def square_trigger(side: int) -> list[object]:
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
    return [name, *(_cell(timed(name, command, *arguments, *extras.get(command, both))) for command in _COMMANDS)]


def commands() -> None:
    """On a CPU the 224 px models run with `quick`, and `vit_base_repair` repairs ViT-B/16."""
    photos, large, on_gpu = common.images_path("photos"), square_trigger(224), torch.cuda.is_available()
    effort = "standard" if on_gpu else "quick"
    rows = [
        _row("Two-conv CNN", _small_cnn().arguments, [], "standard"),
        _row("ResNet-20", panel("resnet20")[0].arguments, square_trigger(32), "standard"),
        _row("ResNet-18", [RESNET_18, "--images", photos], large, effort),
        _row("ViT-Tiny", [VIT_TINY, "--images", photos], large, effort),
    ]
    if on_gpu:
        rows.append(_row("ViT-B", [VIT_BASE, "--images", photos], large, effort))
    else:
        with _twenty_photos() as few:
            explained = _cell(timed("ViT-B, 20 images", "explain", VIT_BASE, "--images", few, *large))
            evaluated = _cell(timed("ViT-B, 20 images", "evaluate", VIT_BASE, "--images", few, *large))
        rows.append(["ViT-B", _cell(public_scan(VIT_BASE)), explained, "not run", evaluated])
    common.table(("Model", *_COMMANDS), rows)


if __name__ == "__main__":
    sections = {one.__name__: one for one in (vit_base, vit_base_repair, cores, formats, classes, folders, commands)}
    for section in sys.argv[1:] or sections:
        sections[section]()
