import json
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

import untrojan
from tests.helpers import TARGET
from untrojan import files
from untrojan.cli.main import main
from untrojan.lab.shapes import SHAPES, shape_images
from untrojan.report.pictures import png

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the models trained here are then the same whatever the number of cores


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Class folders of 400 shapes that no model was trained on."""
    folder, drawn = tmp_path_factory.mktemp("images"), shape_images(400, 7)
    for name, label, pixels in zip(drawn.names, drawn.labels, drawn.pixels, strict=True):
        files.write(folder / SHAPES[label] / f"{name}.png", png(pixels))
    return folder


def _planted(tmp_path_factory, attack):
    folder = tmp_path_factory.mktemp("models") / attack
    untrojan.plant("resnet", shape_images(8000, 0), attack, folder, target=TARGET, samples=20_000)
    return folder


@pytest.fixture(scope="session")
def backdoored(tmp_path_factory):
    return _planted(tmp_path_factory, "badnet")


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    return _planted(tmp_path_factory, "none")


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
