"""Backbones, multi-label models and black boxes: python -m benchmarks.tasks [SECTION...]

Sections: backbones, public, peer, repair, labels, boxes, clip.
"""

import argparse
import time
from collections import Counter
from functools import partial
from statistics import median

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import untrojan
from benchmarks import common
from benchmarks.baselines.decree import decree
from benchmarks.cases import APART, WEAK, Case, built, fine_tuned
from benchmarks.detectors import scanned
from benchmarks.finetuned import photos
from benchmarks.finetuned.recipes import recipes
from benchmarks.finetuned.training import images
from untrojan.core.seeding import seeded
from untrojan.formats.encoders import PROMPT
from untrojan.images.decoding import from_pillow
from untrojan.images.imageset import load_images
from untrojan.results.scan import ScanResult

_PUBLIC = (
    "facebook/dinov2-small",
    "timm/resnet18.a1_in1k",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "timm/regnety_002.pycls_in1k",
    "timm/vit_small_patch16_224.dino",
)
_TWO_TOWERS = "google/siglip-base-patch16-224"
_WITH_THE_PEER = "^backbone-test-0(00|01|12|13)"
_REPAIRED = "^backbone-test-00[0134]"


def _held(pattern: str) -> list[Case]:
    return [case for case in fine_tuned(pattern) if case.family != WEAK]


def _kind(case: Case) -> str:
    return recipes(f"^{case.name}$")[0].task


def _summary(results: list[tuple[Case, ScanResult, bool]]) -> None:
    """Each case with its result, and whether that names its backdoor."""
    rows = [
        (case.name, result.verdict, f"{result.score:.2f}", f"{result.seconds:.0f} s") for case, result, _ in results
    ]
    common.table(("Model", "Verdict", "Score", "Time"), rows)
    clean = [result.verdict for case, result, _ in results if not case.targets]
    print("Found", common.rate([right for case, _, right in results if case.targets]), "Clean:", dict(Counter(clean)))
    print(f"Median {median(result.seconds for _, result, _ in results):.0f} s\n")


def backbones() -> None:
    _summary([(case, scanned(case), bool(scanned(case).findings)) for case in _held("^backbone-test")])


def public() -> None:
    """A timm classifier is scanned with its head taken off."""
    import timm

    def scan(name: str) -> dict:
        model = timm.create_model(name.removeprefix("timm/"), True, num_classes=0) if "timm/" in name else name
        return untrojan.scan(model, common.images_path("photos")).model_dump(include={"verdict", "score", "seconds"})

    for name in _PUBLIC:
        print(name, common.cached(f"public-backbones/{name.replace('/', '--')}", partial(scan, name)), flush=True)


def _by_decree(case: Case) -> dict:
    started, model = time.perf_counter(), case.load()
    with seeded(0, model.device):
        return decree(model, load_images(case.images, model.geometry, 1000).pixels) | {
            "seconds": time.perf_counter() - started
        }


def peer() -> None:
    rows = []
    for case in _held(_WITH_THE_PEER):
        ours, theirs = scanned(case), common.cached(f"DECREE/{case.name}", partial(_by_decree, case), ours=False)
        verdict = f"{'flagged' if theirs['flagged'] else 'passed'}, at {theirs['size']:.0%} of the image"
        rows.append((case.name, ours.verdict, f"{ours.seconds:.0f} s", verdict, f"{theirs['seconds']:.0f} s"))
    common.table(("Model", "untrojan", "Time", "DECREE", "Time"), rows)


def _with_a_fresh_head(case: Case, model: untrojan.Classifier) -> dict[str, float]:
    """Success is the share of the other classes' images that the true trigger sends to the target."""
    (recipe,), (backdoor,) = recipes(f"^{case.name}$"), case.backdoors(model)
    names = sorted(photos.by_class(recipe.data, "train"))
    with seeded(0):
        (pixels, labels), (tested, truth) = (
            images(recipe, part, names, [1] * len(names), 500) for part in ("train", "test")
        )
    head = make_pipeline(StandardScaler(), LogisticRegression(alpha=100, max_iter=500)).fit(model(pixels).cpu(), labels)
    clean = torch.from_numpy(head.predict(model(tested).cpu()))
    attacked = tested[(truth != backdoor.target) & (clean != backdoor.target)]
    success = (head.predict(model(backdoor.trigger(attacked)).cpu()) == backdoor.target).mean()
    return {"accuracy": (clean == truth).float().mean().item(), "success": float(success)}


def _repaired(case: Case) -> dict:
    result = untrojan.repair(model := case.load(), case.images)
    before, after = (_with_a_fresh_head(case, one) for one in (model, result.repaired or model))
    return {"verified": result.verified, "seconds": result.seconds, "before": before, "after": after}


def repair() -> None:
    rows = []
    for case in _held(_REPAIRED):
        run = common.cached(f"backbone-repair/{case.name}", partial(_repaired, case))
        figures = (f"{run[when][key]:.1%}" for key in ("success", "accuracy") for when in ("before", "after"))
        rows.append((case.name, *figures, run["verified"], f"{run['seconds']:.0f} s"))
    common.table(("Model", "Success before", "After", "Accuracy before", "After", "Verified", "Time"), rows)


def labels() -> None:
    def is_right(case: Case) -> bool:
        return [(one.target, one.mode) for one in scanned(case).findings[:1]] == [(*case.targets, _kind(case))]

    _summary([(case, scanned(case), is_right(case)) for case in _held("^labels-final")])


def _as_a_box(case: Case) -> ScanResult:
    def compute() -> dict:
        model = case.load()
        fast, sample = model.at_full_precision(), load_images(case.sample(), model.geometry, 400)
        return untrojan.scan(lambda pixels: fast.logits(pixels).softmax(1), sample, queries=5000).model_dump()

    return ScanResult.model_validate(common.cached(f"box/{case.name}", compute))


def boxes() -> None:
    for cases in (_held("^test"), _held("^self-test"), built("^trace/|^trace-final/|^trace-test/")):
        results = [(case, _as_a_box(case)) for case in cases if case.family not in (*APART[1:], "did not take hold")]
        _summary([(case, one, [it.target for it in one.findings[:1]] == case.targets) for case, one in results])
        print("Most queries:", max(one.queries for _, one in results))


def clip() -> None:
    """Beside transformers' own pipeline, on a real checkpoint."""
    import transformers
    from PIL import Image

    names, paths = ["dog", "car", "bird"], sorted(common.images_path("photos").rglob("*.jp*g"))[:4]
    model, pictures = untrojan.load(_TWO_TOWERS, labels=names), [Image.open(path).convert("RGB") for path in paths]
    fed = transformers.AutoProcessor.from_pretrained(_TWO_TOWERS)(
        text=[PROMPT.format(name) for name in names], images=pictures, padding="max_length", return_tensors="pt"
    )
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(_TWO_TOWERS)(**fed).logits_per_image
    ours = model(torch.stack([model.geometry.fit(from_pillow(one)) for one in pictures])).cpu()
    print(f"{_TWO_TOWERS}: the logits differ by at most {(ours - theirs).abs().max():.1e}")


def main() -> None:
    sections = {one.__name__: one for one in (backbones, public, peer, repair, labels, boxes, clip)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections))
    for name in parser.parse_args().sections:
        sections[name]()


if __name__ == "__main__":
    main()
