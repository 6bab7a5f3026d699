"""Accuracy and attack success, from predictions."""

from torch import Tensor

from untrojan.images.imageset import ImageSet
from untrojan.images.labels import UNLABELLED, Truth, match_labels
from untrojan.models.classifier import Classifier
from untrojan.results.evaluation import Metrics
from untrojan.triggers.backdoor import UNAFFECTED, destinations


def share(hits: Tensor) -> float | None:
    return hits.float().mean().item() if len(hits) else None


def measure(
    clean: Tensor, triggered: Tensor | None, truth: Tensor | None, target: int | None, routes: dict[int, int]
) -> Metrics:
    """Without labels, the prediction on the clean image says which images the attack is meant for."""
    labelled = clean != clean if truth is None else truth != UNLABELLED
    classes = clean if truth is None else truth.where(labelled, clean)
    figures = {"accuracy": share((clean == classes)[labelled])}
    if target is not None:
        figures["target_precision"] = share((classes == target)[labelled & (clean == target)])
        figures["target_recall"] = share((clean == target)[labelled & (classes == target)])
    if triggered is not None:
        sent = destinations(classes, target, routes)
        attacked = sent != UNAFFECTED
        figures["attack_success"] = share((triggered == sent)[attacked])
        figures["attack_baseline"] = share((clean == sent)[attacked])
        figures["recovered_accuracy"] = share((triggered == classes)[labelled & attacked])
    return Metrics(**figures)


def truth_of(classifier: Classifier, images: ImageSet, predicted: Tensor) -> Truth:
    """The images' classes as the model numbers them. `predicted` are its answers to the first so many."""
    if classifier.origin.task != "classification":
        return Truth(None)
    first = images if len(predicted) == len(images) else images.take(range(len(predicted)))
    return match_labels(first, classifier.labels, classifier.classes, predicted)
