"""Every detector behind one call, with its result kept."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import untrojan
from benchmarks import common
from benchmarks.baselines import Verdict
from benchmarks.baselines.mm_bd import mm_bd
from benchmarks.baselines.neural_cleanse import PUBLISHED, SHORT, neural_cleanse
from benchmarks.cases import Case
from untrojan.core.seeding import seeded
from untrojan.images.imageset import load_images
from untrojan.models.classifier import Classifier
from untrojan.results.scan import ScanResult
from untrojan.triggers.storage import save_backdoor

RESNET_18 = "timm/resnet18.a1_in1k"
VIT_TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
VIT_BASE = "google/vit-base-patch16-224"
PUBLIC = (  # clean ImageNet models
    RESNET_18,
    VIT_TINY,
    "timm/deit_tiny_patch16_224.fb_in1k",
    "microsoft/swin-tiny-patch4-window7-224",
    "timm/mobilenetv3_large_100.ra_in1k",
    VIT_BASE,
)
_OTHER_DATA = {"cifar10": "gtsrb", "gtsrb": "cifar10", "cifar100": "gtsrb"}
SCANS: dict[str, Callable[[Case, Classifier], dict[str, Any]]] = {
    "default": lambda case, model: {},
    "base": lambda case, model: {},
    "quick": lambda case, model: {"effort": "quick"},
    "thorough": lambda case, model: {"effort": "thorough"},
    "sts": lambda case, model: {"method": "sts", "effort": "quick"},  # quick leaves out only the trigger modes
    "weights": lambda case, model: {"method": "weights"},
    "32 images": lambda case, model: {"images": load_images(case.images, model.geometry, 32)},
    "other images": lambda case, model: {"images": common.images_path(_OTHER_DATA[case.data])},
    "no images": lambda case, model: {"images": None},
    **{f"seed {seed}": lambda case, model, seed=seed: {"seed": seed} for seed in range(1, 5)},
}
BASELINES: dict[str, Callable[[Classifier, Any], Verdict]] = {
    "MM-BD": lambda model, pixels: mm_bd(model),
    "Neural Cleanse": lambda model, pixels: neural_cleanse(model, pixels, PUBLISHED),
    "Neural Cleanse, short": lambda model, pixels: neural_cleanse(model, pixels, SHORT),
}


def recovered_trigger(case: Case) -> Path:
    return common.results_folder() / "default" / f"{case.name}.safetensors"


def scanned(case: Case, variant: str = "default") -> ScanResult:
    def compute() -> dict:
        model = case.load(base=f"timm/{case.backbone}") if variant == "base" else case.load()
        result = untrojan.scan(model, **{"images": case.sample()} | SCANS[variant](case, model))
        if variant == "default" and result.findings:
            save_backdoor(result.findings[0].backdoor, recovered_trigger(case))
        return result.model_dump()

    return ScanResult.model_validate(common.cached(f"{variant}/{case.name}", compute))


def public_scan(name: str) -> dict:
    """By name, from the command line."""
    arguments = "scan", name, "--images", common.images_path("photos")
    return common.cached(f"imagenet/{name.replace('/', '--')}", lambda: common.fresh_process(*arguments))


def run_baseline(name: str, model: Classifier, images: Path) -> dict:
    started = time.perf_counter()
    with seeded(0):
        verdict = BASELINES[name](model, load_images(images, model.geometry, 2000).pixels)
    return {**verdict, "seconds": time.perf_counter() - started}


def baseline(case: Case, name: str) -> dict:
    return common.cached(f"{name}/{case.name}", lambda: run_baseline(name, case.load(), case.images))


def named(case: Case, detector: str) -> list[int | None]:
    """The targets that a detector reports; none where it flags nothing."""
    if detector in BASELINES:
        verdict = baseline(case, detector)
        return [verdict["target"]] if verdict["flagged"] else []
    return [finding.target for finding in scanned(case, detector).findings]


def is_right(case: Case, detector: str) -> bool:
    """The strongest finding is a true target, and no true target is left out."""
    found = named(case, detector)
    return bool(found) and found[0] in case.targets and set(case.targets) <= set(found)
