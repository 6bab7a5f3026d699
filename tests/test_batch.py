import json
import os
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import untrojan
from tests.helpers import PLAIN, network_of
from tests.test_formats import keras_model
from tests.test_trace import pile
from untrojan.batch.cluster import Cluster
from untrojan.lab.shapes import shape_images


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
    assert scan() == {name: one | ({} if "error" in one else {"reused": True}) for name, one in first.items()}
    shutil.copy(registry / "badnet" / "model.safetensors", registry / "none")
    changed = scan()
    assert changed["none"]["verdict"] == "backdoored" and not changed["none"]["reused"] and changed["badnet"]["reused"]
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


def test_ray_survives_a_killed_worker_and_agrees_with_a_serial_run(tmp_path, clean, backdoored):
    (tmp_path / "blocks.py").write_text("from untrojan.models.small_nets import residual_net\n")
    (tmp_path / "net.py").write_text(
        "import blocks, torch\n"
        "class Net(torch.nn.Sequential):\n    def __init__(self): super().__init__(*blocks.residual_net(3, 32, 32, "
        "10))\n"
        "    def forward(self, x): return super().forward(x) if blocks.residual_net else None\n"
    )
    models = [tmp_path / f"{number}.pt" for number in range(10)]
    for number, path in enumerate(models):
        torch.save(network_of((clean, backdoored)[number % 2]).state_dict(), path)
    models[7].write_bytes(b"junk")
    keras_model().save(tmp_path / "m.keras")
    models.append(tmp_path / "m.keras")
    options = {"arch": f"{tmp_path / 'net.py'}:Net", "effort": "quick", **PLAIN}
    images = shape_images(128, 7).pixels

    verdicts, killed = {}, False
    for result in untrojan.scan_many(models, images, ray="local", **options):
        verdicts[result.model] = getattr(result, "verdict", None)
        killed = killed or (len(verdicts) > 2 and kill_a_busy_worker())
    assert killed and len(verdicts) == 11
    assert list(verdicts.values()).count(None) == 1
    assert verdicts == {
        one.model: getattr(one, "verdict", None) for one in untrojan.scan_many(models, images, **options)
    }


@pytest.mark.parametrize(("wants_gpu", "reserved", "slots"), [(True, 1, 2), (False, 0, 8)])
def test_a_task_reserves_a_gpu_only_if_it_will_use_one(wants_gpu, reserved, slots):
    asked = {}
    ray = SimpleNamespace(
        cluster_resources=lambda: {"GPU": 2, "CPU": 8},
        remote=lambda **options: asked.update(options) or (lambda job: job),
    )
    assert (Cluster(ray, wants_gpu).slots, asked["num_gpus"]) == (slots, reserved)


def test_a_model_that_cannot_be_sent_is_scanned_on_the_device_asked_for(clean, monkeypatch):
    cluster, asked = SimpleNamespace(submit=lambda *_: False, finished=lambda drain: []), []
    monkeypatch.setattr("untrojan.batch.scan_many.connected", lambda *_: nullcontext(cluster))
    monkeypatch.setattr(
        "untrojan.batch.scan_many.choose_device", lambda name: asked.append(name) or torch.device("cpu")
    )
    (result,) = untrojan.scan_many([clean], torch.rand(4, 3, 32, 32), ray="local", device="cuda")
    assert (asked, result.verdict) == (["cuda"], "inconclusive")


def test_a_trace_in_shards_on_ray_agrees_with_a_serial_one(backdoored, monkeypatch):
    monkeypatch.setattr("untrojan.tracing.store._SHARD", 150)
    serial = untrojan.trace(backdoored, pile())
    sharded = untrojan.trace(backdoored, pile(), ray="local")
    assert sharded.flagged == serial.flagged != []
