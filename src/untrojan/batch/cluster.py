"""Running jobs as Ray tasks. Jobs travel as bytes, so workers need none of the driver's files."""

import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import untrojan
from untrojan.core.errors import FAILURES, UntrojanError, explained, gist, require, sentence
from untrojan.core.options import option
from untrojan.formats.architectures import USERS_MODULES

LOCAL = "local"
_RETRIES = 3  # after a worker's death; a job's own error is final


def _run(job: bytes) -> Any:
    try:
        return pickle.loads(job)()
    except FAILURES as error:  # sent back as a sentence, since the driver may lack the error's class
        return UntrojanError(sentence(error))


class Cluster[Key]:
    def __init__(self, ray: Any, wants_gpu: bool) -> None:
        self.ray = ray
        resources = ray.cluster_resources()
        gpus = int(resources.get("GPU", 0)) * wants_gpu
        self.slots = gpus or int(resources.get("CPU", 1))
        self.task = ray.remote(num_gpus=min(gpus, 1), max_retries=_RETRIES)(_run)
        self.running: dict[Any, Key] = {}

    def submit(self, key: Key, job: Callable[[], Any]) -> bool:
        """False for a job that cannot be pickled."""
        for name in USERS_MODULES:
            self.ray.cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            packed = self.ray.cloudpickle.dumps(job)
        except Exception:  # TorchScript and ONNX Runtime each refuse in their own way
            return False
        self.running[self.task.remote(packed)] = key
        return True

    def finished(self, drain: bool = False) -> Iterator[tuple[Key, Any]]:
        """Values, or UntrojanErrors, of jobs that have ended. It waits while the queue is full, to bound memory."""
        while self.running:
            wait = drain or len(self.running) >= 2 * self.slots
            ready, _ = self.ray.wait(list(self.running), timeout=None if wait else 0)
            if not ready:
                return
            try:
                value = self.ray.get(ready[0])
            except self.ray.exceptions.RayError as error:
                value = UntrojanError(f"The Ray task failed ({gist(error)}); check the workers' memory and packages.")
            yield self.running.pop(ready[0]), value


@contextmanager
def connected(address: str, wants_gpu: bool = True) -> Iterator[Cluster]:
    """A Ray that the caller has already started is used as it is."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == LOCAL:  # despite its name, this keeps Ray's unauthenticated ports on loopback on Linux too
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = require("ray", "ray")
    ours = not ray.is_initialized()
    if ours:
        shipped = {"runtime_env": {"py_modules": [str(Path(untrojan.__file__).parent)]}}
        with explained(f"Ray at {address} cannot be reached", f"check the address after {option('ray')}"):
            options = {"include_dashboard": False} if address == LOCAL else shipped
            ray.init(address, log_to_driver=False, logging_level="error", **options)
    try:
        yield Cluster(ray, wants_gpu)
    finally:
        if ours:
            ray.shutdown()
