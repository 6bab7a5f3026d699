"""The weight Z-score of the Backdoor Directions paper, which needs no images."""

import torch

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.models.classifier import Classifier
from untrojan.models.hooks import last_linear
from untrojan.models.layouts import find_transformer
from untrojan.results.scan import WEIGHTS_FALSE_ALARMS, Z_THRESHOLD, Finding, Outcome, ZScores

_WEIGHTS_CAVEAT = (
    f"This verdict is the Backdoor Directions paper's weight Z-score. {WEIGHTS_FALSE_ALARMS} Rely on the default scan."
)
_THRESHOLDS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15)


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
            f"{option('method', 'weights')} needs a ViT, DeiT or Swin with three or more classes; "
            f"use the default method."
        )
    z, classes = torch.tensor(grid.z), torch.tensor(grid.top_class)
    votes = classes[z > Z_THRESHOLD].bincount(minlength=1)
    findings, score = [], 0.5 * z.max().item() / Z_THRESHOLD
    if votes.any():
        target, score = int(votes.argmax()), 0.5 + 0.5 * votes.max().item() / z.numel()
        why = f"This class has a Z-score above {Z_THRESHOLD:g} in {int(votes.max())} of the grid's {z.numel()} cells."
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
