"""The two papers' detectors as scan methods. Each gives its paper's verdict, and says where that fails."""

import torch

from untrojan.errors import UntrojanError
from untrojan.models.classifier import Classifier
from untrojan.models.hooks import last_linear
from untrojan.models.layouts import find_transformer
from untrojan.results.scan import Finding, Outcome, ZScores
from untrojan.scanning import sts
from untrojan.scanning.health import has_gradients
from untrojan.scanning.leads import Lead, as_finding
from untrojan.scanning.modes import find_modes
from untrojan.scanning.subject import Subject
from untrojan.triggers import Backdoor

_STS_CAVEAT = (
    "This verdict is the Scalable Trojan Scanner paper's rule. It assumes a small patch that works anywhere on 99% of "
    "images: it misses patches tied to one place, weak backdoors and whole-image triggers, and it flags clean "
    "models that have a natural universal patch. Rely on the default scan."
)
WEIGHTS_FALSE_ALARMS = "It flagged 4 of 7 clean transformers, and named the right class in 0 of 12 backdoored ones."
_WEIGHTS_CAVEAT = (
    f"This verdict is the Backdoor Directions paper's weight Z-score. {WEIGHTS_FALSE_ALARMS} Rely on the default scan."
)
_THRESHOLDS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15)
Z_LINE = 3.0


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
    finding = as_finding(subject, Lead("roaming-patch", Backdoor(patch, target), 0, why)) if flagged else None
    modes = find_modes(subject, side, restarts) if flagged and restarts else None
    return Outcome(
        verdict="backdoored" if flagged else "none-found",
        score=score,
        findings=[finding.model_copy(update={"score": score})] if finding else [],
        searched=[f"patches of up to {largest}x{largest} pixels that work anywhere"],
        not_searched=["every other kind of trigger"],
        caveats=[_STS_CAVEAT],
        entropy=entropy,
        threshold=threshold,
        modes=modes[0] if modes else None,
    )


@torch.no_grad()
def z_scores(classifier: Classifier) -> ZScores | None:
    """How often each class's readout direction lines up with the first layers' output weights (section 8)."""
    transformer = find_transformer(classifier.model)
    head = transformer and last_linear(classifier.model, classifier.sample(1))
    blocks = [block for block in transformer.blocks if block.width == head.in_features] if transformer and head else []
    if not head or not blocks or head.out_features < 3:
        return None
    thresholds = head.weight.new_tensor(_THRESHOLDS)
    per_layer = []
    for block in blocks:
        alignment = (head.weight @ torch.cat([block.attention_out.weight, block.mlp_out.weight], 1)).abs()
        per_layer.append(torch.stack([(alignment > threshold).sum(1) for threshold in thresholds]))
    scores, order = torch.stack(per_layer).cumsum(0).float().sort(2, descending=True)
    z = (scores[..., 0] - scores[..., 1]) / scores[..., 1:].std(2, correction=0).maximum(thresholds)
    return ZScores(thresholds=list(_THRESHOLDS), z=z.tolist(), top_class=order[..., 0].tolist())


def weights_scan(classifier: Classifier) -> Outcome:
    grid = z_scores(classifier)
    if grid is None:
        raise UntrojanError(
            "--method weights needs a ViT, DeiT or Swin with three or more classes; use the default method."
        )
    z, classes = torch.tensor(grid.z), torch.tensor(grid.top_class)
    votes = classes[z > Z_LINE].bincount(minlength=1)
    findings, score = [], 0.5 * z.max().item() / Z_LINE
    if votes.any():
        target, score = int(votes.argmax()), 0.5 + 0.5 * votes.max().item() / z.numel()
        why = f"This class has a Z-score above {Z_LINE:g} in {int(votes.max())} of the grid's {z.numel()} cells."
        findings = [Finding(target=target, family="weights", success_rate=None, score=score, evidence=why)]
    return Outcome(
        verdict="backdoored" if findings else "none-found",
        score=score,
        findings=findings,
        searched=["the weights, with no images"],
        not_searched=["any trigger"],
        caveats=[_WEIGHTS_CAVEAT],
        z_scores=grid,
    )
