"""Reasons why a model cannot be judged."""

import torch

from untrojan.core.options import option
from untrojan.inversion.subject import Subject

LEAST_IMAGES = 16


def unjudgeable(subject: Subject) -> str | None:
    classifier, search = subject.classifier, subject.search
    if not search.logits.isfinite().all():
        return (
            f"The model's outputs are not finite numbers; check its weights and {option('mean')} and {option('std')}."
        )
    first, second = (classifier(search.pixels[:4]) for _ in range(2))
    if (first - second).abs().max() > 1e-3 * first.std(1).mean() + 1e-6:
        return "The model answers differently each time it is shown the same image; switch off its randomness."
    if not subject.objective.tells_images_apart:
        answer = "class" if classifier.task == "classification" else "answer"
        return (
            f"The model gives one {answer} for nearly every image; check {option('mean')}, "
            f"{option('std')} and {option('size')}, "
            f"and give {option('images')} of several of its classes."
        )
    return None


def has_gradients(subject: Subject) -> bool:
    if not subject.classifier.differentiable:
        return False
    own = subject.search.classes[:4, None]
    _, gradient = subject.classifier.gradient(
        subject.search.pixels[:4], lambda logits, rows: logits.gather(1, own[rows]).sum()
    )
    return bool(torch.count_nonzero(gradient.abs() > 1e-12))
