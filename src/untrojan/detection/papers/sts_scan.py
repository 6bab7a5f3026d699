"""The Scalable Trojan Scanner as a method of `scan`."""

from untrojan.detection.confirmation import as_finding, confirmed
from untrojan.detection.health import has_gradients
from untrojan.detection.papers import sts
from untrojan.detection.papers.modes import find_modes
from untrojan.inversion.subject import Subject
from untrojan.results.measurement import Measurement
from untrojan.results.scan import Outcome
from untrojan.triggers import Backdoor

_STS_CAVEAT = (
    "This verdict is the Scalable Trojan Scanner paper's rule. It assumes a small patch that works anywhere on 99% of "
    "images: it misses patches tied to one place, weak backdoors and whole-image triggers, and it flags clean "
    "models that have a natural universal patch. Rely on the default scan."
)


def sts_scan(subject: Subject, patch_size: int | None, grid: bool, restarts: int) -> Outcome:
    """A given size uses Eq. 2, `grid` tries every size up to it, and otherwise Eq. 3 finds the size."""
    if not has_gradients(subject):
        return Outcome(verdict="inconclusive", score=0, reason="The model gives no gradients, which this method needs.")
    largest = patch_size or max(1, min(subject.shape[1:]) // 4)
    threshold = sts.entropy_threshold(subject.classifier.classes)
    trials = []
    for side in sorted({max(1, largest * step // 8) for step in range(1, 9)}) if grid else [largest]:
        patch = sts.reverse_engineer(subject, side, size_known=grid or patch_size is not None)
        predicted = sts.predictions(subject, patch)[0]
        trials.append((sts.entropy(predicted), side, patch, int(predicted.mode().values)))
        if trials[-1][0] <= threshold:
            break
    entropy, side, patch, target = min(trials, key=lambda trial: trial[0])
    score, flagged = threshold / (threshold + entropy), entropy <= threshold
    why = f"With the patch, the predictions' entropy is {entropy:.4f} bits, against Lemma 1's {threshold:.4f}."
    found = Measurement(search="sts", rule="sts", family=patch.family, target=target, backdoor=Backdoor(patch, target))
    findings = [as_finding(subject.classifier, confirmed(subject, found), score, why)] if flagged else []
    modes = find_modes(subject, side, restarts) if flagged and restarts else None
    return Outcome(
        verdict="backdoored" if flagged else "none-found",
        score=score,
        findings=findings,
        searched=[f"patches of up to {largest}x{largest} pixels that work anywhere"],
        not_searched=["every other kind of trigger"],
        caveats=[_STS_CAVEAT],
        entropy=entropy,
        threshold=threshold,
        modes=modes[0] if modes else None,
    )
