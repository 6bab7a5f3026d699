"""Clean images beside their triggered selves, from whichever form of trigger the user gave."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.images.copies import with_copies
from untrojan.images.imageset import Images, ImageSet
from untrojan.models.classifier import Classifier
from untrojan.triggers import Backdoor
from untrojan.triggers.backdoor import destinations
from untrojan.triggers.given import TriggerLike, given_backdoor


@dataclass(frozen=True)
class Pairs:
    images: ImageSet
    triggered: Tensor
    target: int | None
    routes: dict[int, int]
    backdoor: Backdoor | None = None  # None where only triggered copies were given

    @classmethod
    def of(cls, images: ImageSet, backdoor: Backdoor) -> Pairs:
        trigger = backdoor.trigger.to("cpu")
        triggered = images.pixels.clone()
        for part in triggered.split(256):
            part.copy_(trigger(part))
        return cls(images, triggered, backdoor.target, backdoor.routes, backdoor)

    def take(self, rows: Sequence[int]) -> Pairs:
        return replace(self, images=self.images.take(rows), triggered=self.triggered[list(rows)])

    def destinations(self, classes: Tensor) -> Tensor:
        return destinations(classes, self.target, self.routes)


def given_pairs(
    classifier: Classifier, images: ImageSet, trigger: TriggerLike | None, triggered: Images, target: int | None
) -> Pairs | None:
    """None where no trigger was given."""
    if trigger is not None and triggered is not None:
        raise UntrojanError(f"Both {option('trigger')} and {option('triggered')} were given; choose one.")
    if trigger is not None:
        backdoor = given_backdoor(trigger, classifier.geometry.shape)
        if target is not None:
            sources = backdoor.routes if backdoor.target is not None else {}
            backdoor = replace(backdoor, target=target, routes=dict.fromkeys(sources, target))
        pairs = Pairs.of(images, backdoor)
    elif triggered is not None:
        classifier.check_classifies(option("triggered"))
        pairs = Pairs(*with_copies(images, triggered, classifier.geometry), target, {})
    elif target is not None:
        raise UntrojanError(
            f"{option('target')} belongs to a trigger; add {option('trigger')} or {option('triggered')}, "
            f"or leave it out."
        )
    else:
        return None
    if pairs.target is None and not pairs.routes and classifier.task != "embedding":
        raise UntrojanError(f"The trigger does not say which class it forces; add {option('target')}.")
    check_target(classifier, pairs.target, pairs.routes)
    return pairs


def check_target(classifier: Classifier, target: int | None, routes: dict[int, int]) -> None:
    if not all(0 <= index < classifier.classes for index in (target or 0, *routes, *routes.values())):
        raise UntrojanError(
            f"The trigger's target is not one of the model's {classifier.classes} classes; check {option('target')}."
        )
