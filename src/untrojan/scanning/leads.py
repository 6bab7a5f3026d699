"""A suspicion, and its confirmation on images that the search never saw."""

import math
from dataclasses import dataclass, field

import torch

from untrojan.results.scan import Example, Finding, Search
from untrojan.scanning.subject import Subject
from untrojan.triggers import Backdoor
from untrojan.triggers.backdoor import UNAFFECTED


@dataclass(frozen=True)
class Lead:
    family: str
    backdoor: Backdoor
    evidence: float  # 0 is the line between natural and planted; see judge.py
    why: str
    unit: str = ""
    costs: dict[int, float] = field(default_factory=dict)
    success: float | None = None

    @property
    def score(self) -> float:
        return to_score(self.evidence)

    def as_search(self) -> Search:
        return Search(family=self.family, score=self.score, unit=self.unit, costs=self.costs, success=self.success)


def to_score(evidence: float) -> float:
    return round(0.5 + 0.5 * math.tanh(1.5 * evidence), 4)


def held_out_success(subject: Subject, backdoor: Backdoor) -> tuple[float, int]:
    """The share of held-out images that go where the backdoor sends them, and how many it is meant for."""
    wanted = backdoor.destinations(subject.held_out.classes)
    meant = wanted != UNAFFECTED
    if not meant.any():
        return 0.0, 0
    predicted = subject.classifier.logits(backdoor.trigger(subject.held_out.pixels[meant])).argmax(1)
    return (predicted == wanted[meant]).float().mean().item(), int(meant.sum())


def as_finding(subject: Subject, lead: Lead) -> Finding:
    """Measured at full precision on the model as it was given."""
    backdoor, classes = lead.backdoor, subject.held_out.classes
    wanted = backdoor.destinations(classes)
    meant = wanted != UNAFFECTED
    clean = subject.held_out.pixels[meant]
    triggered = backdoor.trigger(clean)
    after = subject.classifier(triggered).argmax(1)
    return Finding(
        target=backdoor.target,
        sources=sorted(backdoor.routes) or None,
        routes=backdoor.routes,
        mode="all-to-all" if backdoor.target is None else "one-source" if backdoor.routes else "all-to-one",
        family=lead.family,
        success_rate=(after == wanted[meant]).float().mean().item(),
        held_out_images=len(clean),
        score=lead.score,
        evidence=lead.why,
        backdoor=Backdoor(backdoor.trigger.to(torch.device("cpu")), backdoor.target, backdoor.routes),
        examples=Example.some(clean, triggered, classes[meant], after),
    )
