"""Where benchmarks find their data, and how they keep what they have already computed."""

import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

import untrojan
from untrojan.core import files
from untrojan.images.geometry import Geometry
from untrojan.images.imageset import ImageSet, load_images

CACHE = Path(os.environ.get("UNTROJAN_CACHE", Path.home() / ".cache" / "untrojan"))
FIGURES = Path(__file__).parent.parent / "docs" / "figures"
# A child's peak memory starts from its parent's, so the parent must be small.
_LAUNCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def material(*parts: str) -> Path:
    """A path under UNTROJAN_DATA, the folder that holds data/ and panel/."""
    if "UNTROJAN_DATA" not in os.environ:
        raise SystemExit("Skipped: set UNTROJAN_DATA to the folder described in docs/benchmarks.md.")
    return Path(os.environ["UNTROJAN_DATA"], *parts)


def images_path(data: str, split: str = "test") -> Path:
    return material("data", "photos") if data == "photos" else material("data", data, f"{split}.parquet")


@cache
def images(data: str, split: str, geometry: Geometry) -> ImageSet:
    return load_images(images_path(data, split), geometry, 10**6, max_values=2**31)


def model_folder(zoo: str, name: str, recipe: dict[str, Any]) -> Path:
    """Where a trained model is kept. Only its recipe decides that, so a change of code retrains nothing."""
    digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()
    return CACHE / zoo / f"{name}-{digest[:8]}"


@cache
def results_folder() -> Path:
    """Named after the code of the package and of the benchmarks, so that no figure outlives the code that made it."""
    roots = Path(untrojan.__file__).parent, Path(__file__).parent
    code = [path for root in roots for path in sorted(root.rglob("*")) if path.suffix in (".py", ".json")]
    return CACHE / "results" / files.sha256(*code)[:12]


def cached(key: str, compute: Callable[[], Any], ours: bool = True) -> Any:
    """The JSON value stored under `key`, computed if it is missing. A change of the code measures `ours` again."""
    path = (results_folder() if ours else CACHE / "results" / "peers") / f"{key}.json"
    if not path.exists():
        files.write(path, json.dumps(compute()))
    return json.loads(path.read_text())


def fresh_process(*arguments: object, **environment: str) -> dict[str, Any]:
    """A command's JSON result, with the wall time and peak memory of its process."""
    started = time.perf_counter()
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", "untrojan", *map(str, arguments), "--format=json"]
    result, peak = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | environment).stdout.splitlines()
    return json.loads(result) | {"wall_seconds": time.perf_counter() - started, "peak_gb": int(peak) / 1e6}


def save_figure(name: str, png: bytes) -> None:
    files.write(FIGURES / f"{name}.png", png)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def rate(hits: Sequence[bool]) -> str:
    """A count with its 95% Wilson interval."""
    if not hits:
        return "not run"
    low, high = binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    return f"{sum(hits)}/{len(hits)} ({low:.0%}-{high:.0%})"
