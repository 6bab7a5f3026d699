"""Every command and Python example in the manual runs, on small stand-ins and at the least effort."""

import datetime
import doctest
import io
import re
import shlex
import shutil
from contextlib import nullcontext
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import untrojan
from tests.helpers import STORED, TARGET, corner_patch, network_of
from untrojan.cli import trojai
from untrojan.core import dates, files
from untrojan.lab.shapes import SHAPES, shape_images
from untrojan.report.pictures import png

ROOT = Path(__file__).parent.parent
_BLOCKS = re.compile(r"^```(sh|python)\n(.*?)^```", re.M | re.S)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if _BLOCKS.search(page.read_text())]
_SETS_UP = ("make", "pip", "curl", "tar")  # these need a network
_SMALLER = {
    r"timm:(resnet18|mobilenet\S+)": "resnet",
    r"\b224\b": "32",
    r"\b28\b": "3",
    r"queries=5000": "queries=500",
    r"trigger_modes\(.*?, patch_size=\d": "trigger_modes('roaming', images, patch_size=4, restarts=4",
    r"(?<=model, images), mean=0.5, std=0.5": "",  # the stand-in is loaded already
}
_MODELS = "my-model", "model", "models/one", "registry/one"
_FOLDERS = "photos", "trusted", "train", "flower_photos", "examples"


def _with(command, **forced):
    return wraps(command)(lambda *given, **options: command(*given, **options | forced))


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder with every file that the manual names, and the variables that its examples take for granted."""
    folder, shapes = tmp_path_factory.mktemp("manual"), shape_images(150, 7)
    patch, network = corner_patch(TARGET, side=3).trigger, network_of(STORED / "badnet")
    suspects = torch.cat([patch(shapes.pixels[:24]), shape_images(120, 9).pixels])
    for row, (label, image) in enumerate(zip(shapes.labels, shapes.pixels, strict=True)):
        for name in _FOLDERS:
            files.write(folder / name / SHAPES[label] / f"{row}.png", png(image))
        files.write(folder / "photos-with-trigger" / SHAPES[label] / f"{row}.png", png(patch(image[None])[0]))
    for row, image in enumerate(suspects):
        files.write(folder / "uploads" / f"{row}.png", png(image))
    for name in _MODELS:
        shutil.copytree(STORED / "badnet", folder / name)
    shutil.copytree(STORED / "encoder", folder / "my-backbone")
    shutil.copytree(folder / "uploads", folder / "training-set")
    shutil.copytree(STORED / "roaming", folder / "roaming")
    shutil.copy(STORED / "roaming" / "trigger.safetensors", folder)
    (folder / "patch.png").write_bytes(png(torch.cat([patch.pattern[0], patch.mask[0]])))
    (folder / "classes.txt").write_text("\n".join(SHAPES))
    torch.save(network.state_dict(), folder / "model.pth")
    torch.save(network, folder / "model.pt")
    untrojan.scan(folder / "model", shapes, effort="quick").save(folder / "report")
    variables = {"untrojan": untrojan, "torch": torch, "images": shapes, "trusted": shapes, "suspects": suspects}
    return folder, variables | {"model": untrojan.load(folder / "model"), "batch": suspects[:4]}


@pytest.fixture
def run(stand_ins, tmp_path, monkeypatch, cli, brief_repair):
    """Gives the function that runs one block."""
    folder, variables = stand_ins[0], dict(stand_ins[1])
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "here"))
    served = untrojan.load(STORED / "badnet")

    def post(_address, files, timeout):
        scores = served(to_tensor(Image.open(io.BytesIO(files["image"])))[None]).softmax(1)
        return SimpleNamespace(raise_for_status=lambda: None, json=lambda: {"probabilities": scores[0].tolist()})

    monkeypatch.setattr("requests.post", post)
    monkeypatch.setattr("untrojan.formats.load.download", lambda *_: STORED / "badnet")
    monkeypatch.setattr("untrojan.batch.scan_many.connected", lambda *_: nullcontext())  # test_batch.py starts Ray
    monkeypatch.setattr(dates, "today", lambda: datetime.date(2030, 1, 1))
    for name in ("scan", "scan_many", "explain", "repair"):
        monkeypatch.setattr(untrojan, name, _with(getattr(untrojan, name), effort="quick"))

    monkeypatch.setattr(untrojan, "plant", _with(untrojan.plant, samples=100))

    def command(program, *arguments):
        if program == "untrojan-trojai":
            with pytest.raises(SystemExit, match="0"):
                trojai.main(list(arguments))
        elif program not in _SETS_UP:
            done = cli(*arguments[: arguments.index(">") if ">" in arguments else None])
            assert program == "untrojan" and done.status in (0, 1, 3) and done.out, (arguments, done.err)
            if arguments[0] == "plant":  # so brief a training plants nothing
                shutil.copytree(STORED / "badnet", arguments[arguments.index("--out") + 1], dirs_exist_ok=True)

    def block(language, text):
        for pattern, smaller in _SMALLER.items():
            text = re.sub(pattern, smaller, text)
        if language == "python":
            exec(text, variables)
        for line in text.replace("\\\n", " ").splitlines() if language == "sh" else ():
            command(*shlex.split(line, comments=True))

    return block


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_runs_from_top_to_bottom(page, run):
    for language, text in _BLOCKS.findall(page.read_text()):
        run(language, text)


def test_the_examples_in_the_api_reference_run(run):
    documented = [
        getattr(untrojan, name)
        for name in re.findall(r"^::: untrojan\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    ]
    assert {one.__name__ for one in documented} >= {name for name in dir(untrojan) if name.islower() and name[0] != "_"}
    for one in documented:
        run("python", doctest.script_from_examples(one.__doc__ or ""))
