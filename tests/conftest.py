import json
import os
import shutil
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

import untrojan
from tests.helpers import STORED
from untrojan.cli.main import main
from untrojan.core import files
from untrojan.lab.shapes import SHAPES, shape_images
from untrojan.models import precision as precision_module
from untrojan.repairing.loop import SCALES
from untrojan.report.pictures import png

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # results are then the same whatever the number of cores
os.environ["OMP_NUM_THREADS"] = "1"  # and so are those of child processes


def pytest_addoption(parser):
    parser.addoption("--precision", choices=["float32", "bfloat16"], help="run as on such a processor")


def pytest_configure(config):
    if chosen := config.getoption("--precision"):
        precision_module.cpu_has_bfloat16 = lambda: chosen == "bfloat16"


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Class folders of 400 shapes that no model was trained on."""
    folder, drawn = tmp_path_factory.mktemp("images"), shape_images(400, 7)
    for name, label, pixels in zip(drawn.names, drawn.labels, drawn.pixels, strict=True):
        files.write(folder / SHAPES[label] / f"{name}.png", png(pixels))
    return folder


@pytest.fixture(scope="session")
def backdoored(tmp_path_factory):
    return shutil.copytree(STORED / "badnet", tmp_path_factory.mktemp("models") / "badnet")


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    return shutil.copytree(STORED / "none", tmp_path_factory.mktemp("models") / "none")


@pytest.fixture(params=["float32", "bfloat16"])
def precision(request, monkeypatch):
    """Runs a test as on a processor without bfloat16, and as on one with it."""
    monkeypatch.setattr("untrojan.models.precision.cpu_has_bfloat16", lambda: request.param == "bfloat16")
    return getattr(torch, request.param)


@pytest.fixture
def brief_repair(monkeypatch):
    """For tests of what a quick repair writes, and not of how well it works."""
    monkeypatch.setitem(SCALES, "quick", 0.1)


@pytest.fixture(scope="session")
def finding(backdoored, images):
    return untrojan.scan(backdoored, images)


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def refused(self, *words):
        """Exit status 2 and one line that has these words, with no result."""
        assert (self.status, self.out) == (2, "")
        assert self.err.startswith("untrojan: ") and self.err.count("\n") == 1, self.err
        assert "The run failed" not in self.err
        assert all(word in self.err for word in words), self.err


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Run(stop.value.code, *capsys.readouterr())

    return run
