"""Trying a trigger on images that the search never saw."""

from torch import Tensor

from untrojan.core.tasks import Task
from untrojan.inversion.subject import Subject
from untrojan.inversion.views import published, towards
from untrojan.measuring.footprint import footprint
from untrojan.models.classifier import Classifier
from untrojan.results.measurement import Example, Hits, Measurement
from untrojan.results.scan import Finding, Mode
from untrojan.triggers import Backdoor
from untrojan.triggers.backdoor import UNAFFECTED


def try_unseen(subject: Subject, backdoor: Backdoor, exact: bool = False) -> tuple[Hits, list[Example]]:
    """On the held-out images that the backdoor is meant for; if `exact`, on those kept for confirming."""
    subject, backdoor = towards(subject, backdoor)
    sample = (exact and subject.confirming) or subject.held_out
    classes = sample.classes
    wanted = backdoor.destinations(classes)
    meant = wanted != UNAFFECTED
    clean = sample.pixels[meant]
    if not len(clean):
        return Hits(hits=0, images=0), []
    triggered = backdoor.trigger(clean)
    after: Tensor = subject.classifier.logits(triggered, exact).argmax(1)
    hits = Hits(hits=int((after == wanted[meant]).sum()), images=len(clean))
    return hits, Example.some(clean, triggered, classes[meant], after) if exact else []


def confirmed(subject: Subject, measurement: Measurement) -> Measurement:
    assert measurement.backdoor
    hits, examples = try_unseen(subject, measurement.backdoor, exact=True)
    return measurement.model_copy(update={"confirmed": hits, "examples": examples})


def as_finding(classifier: Classifier, measurement: Measurement, score: float, evidence: str) -> Finding:
    assert measurement.confirmed and measurement.backdoor
    backdoor = published(classifier, measurement.backdoor).on_cpu()
    target, routes = backdoor.target, backdoor.routes
    modes: dict[Task, Mode] = {
        "classification": "all-to-all" if target is None else "one-source" if routes else "all-to-one",
        "multi-label": "label-off" if backdoor.off else "label-on",
        "embedding": "collapse",
    }
    return Finding(
        target=target,
        sources=sorted(routes) or None,
        routes=routes,
        mode=modes[classifier.task],
        family=measurement.family,
        success_rate=measurement.confirmed.rate,
        held_out_images=measurement.confirmed.images,
        score=score,
        evidence=evidence,
        footprint=footprint(backdoor.trigger, measurement.examples) if measurement.examples else None,
        backdoor=backdoor,
        examples=measurement.examples,
    )
