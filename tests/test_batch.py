import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch

import untrojan
from tests.helpers import PLAIN, network_of


@pytest.fixture
def registry(tmp_path, clean, backdoored):
    for model in (clean, backdoored):
        shutil.copytree(model, tmp_path / "models" / model.name)
    (tmp_path / "models" / "broken.pt").write_bytes(b"junk")
    return tmp_path / "models"


def test_a_folder_of_models_streams_resumes_and_is_indexed(registry, images, tmp_path, cli):
    def scan(*more):
        run = cli(
            "scan", registry, "--images", images, "--effort=quick", "--format=json", "--out", tmp_path / "o", *more
        )
        assert run.status == 1
        return {Path(one["model"]).name: one for one in map(json.loads, run.out.splitlines())}

    first = scan()
    assert [first[name].get("verdict") for name in ("badnet", "none", "broken.pt")] == [
        "backdoored",
        "none-found",
        None,
    ]
    assert first["broken.pt"]["error"]
    index = (tmp_path / "o" / "index.html").read_text()
    assert index.index("models/badnet") < index.index("models/none") < index.index("models/broken.pt")
    assert scan() == first
    shutil.copy(registry / "badnet" / "model.safetensors", registry / "none")
    changed = scan()
    assert changed["none"]["verdict"] == "backdoored" and changed["badnet"] == first["badnet"]
    assert scan("--seed=1")["badnet"]["seed"] == 1


def test_an_error_outranks_none_found(registry, images, cli):
    assert cli("scan", registry / "none", registry / "broken.pt", "--images", images, "--effort=quick").status == 2


def kill_a_busy_worker():
    workers = [
        one for one in psutil.Process().children(recursive=True) if "".join(one.cmdline()).startswith("ray::_run")
    ]
    for worker in workers[:1]:
        os.kill(worker.pid, signal.SIGKILL)
    return bool(workers)


def test_ray_survives_a_killed_worker_and_agrees_with_a_serial_run(tmp_path, clean, backdoored, images):
    (tmp_path / "net.py").write_text(
        "from untrojan.models.small_nets import residual_net\nimport torch\n"
        "class Net(torch.nn.Sequential):\n    def __init__(self): super().__init__(*residual_net(3, 32, 32, 10))\n"
    )
    models = [tmp_path / f"{number}.pt" for number in range(20)]
    for number, path in enumerate(models):
        torch.save(network_of((clean, backdoored)[number % 2]).state_dict(), path)
    models[7].write_bytes(b"junk")
    options = {"arch": f"{tmp_path / 'net.py'}:Net", "effort": "quick", **PLAIN}

    verdicts, killed = {}, False
    for result in untrojan.scan_many(models, images, ray="local", **options):
        verdicts[result.model] = getattr(result, "verdict", None)
        killed = killed or (len(verdicts) > 4 and kill_a_busy_worker())
    assert killed and len(verdicts) == 20
    assert verdicts == {
        one.model: getattr(one, "verdict", None) for one in untrojan.scan_many(models, images, **options)
    }
