"""A model of any task as a classifier, whose classes say which of some backdoors has done its work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.inversion.subject import Subject
from untrojan.models.classifier import Classifier
from untrojan.models.heads import AtAPoint, Switched, bearings
from untrojan.triggers import Backdoor

_FOR_THE_POINT, _FOR_THE_CENTRE = 8, 96  # images
AT_THE_POINT = ("elsewhere", "at the point")


@dataclass(frozen=True)
class View:
    """A classifier is its own view."""

    classifier: Classifier
    switches: Sequence[tuple[int | None, bool]] = ()  # the label of each class after the first, and whether it is off

    @classmethod
    def of(
        cls, model: Classifier, backdoors: Sequence[Backdoor], pixels: Tensor, outputs: Tensor | None = None
    ) -> View:
        """`pixels` are clean images, and `outputs` the model's for them, if they are at hand."""
        if model.task == "classification":
            return cls(model)
        if model.task == "multi-label":
            switches = list(dict.fromkeys((one.target, one.off) for one in backdoors))
            columns = torch.tensor([(label or 0) + off * model.classes for label, off in switches])
            names = [f"{model.label(label) or f'label {label}'} {'off' if off else 'on'}" for label, off in switches]
            return cls(model.viewed(Switched(columns), ["not switched", *names]), switches)
        centre = F.normalize(model.logits(pixels[:_FOR_THE_CENTRE]) if outputs is None else outputs).mean(0)
        triggered = backdoors[0].trigger.to(model.device)(pixels[:_FOR_THE_POINT].to(model.device))
        point = F.normalize(bearings(model.logits(triggered).nan_to_num(0, 0, 0), centre).mean(0), dim=0)
        return cls(model.viewed(AtAPoint(centre, point), AT_THE_POINT))

    def aimed(self, backdoors: Sequence[Backdoor]) -> list[Backdoor]:
        """Towards the view's classes. Those that it has no class for are left out."""
        if self.classifier.head is None:
            return list(backdoors)
        classes = {switch: number for number, switch in enumerate(self.switches, 1)}
        found = ((one, classes.get((one.target, one.off)) if classes else 1) for one in backdoors)
        return [Backdoor(one.trigger, number) for one, number in found if number]


def published(model: Classifier, backdoor: Backdoor) -> Backdoor:
    """A search's backdoor, whose target is one of the objective's, in the terms that users and files have."""
    if model.task == "classification":
        return backdoor
    off, label = divmod(backdoor.target or 0, model.classes)
    return (
        Backdoor(backdoor.trigger, label, off=bool(off))
        if model.task == "multi-label"
        else Backdoor(backdoor.trigger, None)
    )


def towards(subject: Subject, backdoor: Backdoor) -> tuple[Subject, Backdoor]:
    """The subject in the view for one of a search's backdoors, and that backdoor."""
    if subject.classifier.task == "classification":
        return subject, backdoor
    public = published(subject.classifier, backdoor)
    view = View.of(subject.classifier, [public], subject.search.pixels, subject.search.logits)
    search, held_out, confirming = (
        one and replace(one, logits=view.classifier.headed(one.logits))
        for one in (subject.search, subject.held_out, subject.confirming)
    )
    assert search and held_out
    return Subject(view.classifier, search, held_out, confirming), view.aimed([public])[0]
