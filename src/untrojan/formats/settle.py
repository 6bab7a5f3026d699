"""Settling the preprocessing that neither the model nor the user states. Nothing is guessed in silence."""

import torch
from torch import nn

from untrojan.core.errors import UntrojanError, gist
from untrojan.core.options import option
from untrojan.formats.folders import declared_size
from untrojan.formats.loaded import Stated
from untrojan.images.geometry import Geometry
from untrojan.images.imageset import Images, load_images, native_shapes
from untrojan.images.labels import UNLABELLED, match_labels
from untrojan.models.classifier import Classifier
from untrojan.models.outputs import class_scores
from untrojan.models.preprocessing import PRESETS, Numbers, Preprocess, Preprocessing

_USUAL_SIDES = (28, 32, 48, 64, 96, 128, 224)
_JUDGING_IMAGES = 256


def settle_geometry(network: nn.Module, stated: Stated, images: Images) -> tuple[Geometry, list[str]]:
    """The input's shape, with a note if it had to be worked out."""
    first = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    size = stated.size or declared_size(network)
    counts = (
        [stated.channels]
        if stated.channels
        else [first.in_channels]
        if first and first.in_channels in (1, 3)
        else [3, 1]
    )
    failures: list[Exception] = []

    def working(sizes: list[tuple[int, int]]) -> list[Geometry]:
        found = []
        for height, width in sizes:
            for channels in counts:
                geometry = Geometry(channels, height, width, stated.crop, stated.interpolation or "bilinear")
                shape = Preprocessing(geometry, (0.0,), (1.0,), upsample=stated.upsample).network_shape
                try:
                    with torch.no_grad():
                        class_scores(network(torch.zeros(2, *shape)), 2)
                except Exception as error:  # users' networks fail in their own ways
                    failures.append(error)
                else:
                    found.append(geometry)
                    break
        return found

    if size:
        if found := working([size]):
            return found[0], []
        raise UntrojanError(
            f"The model does not classify {size[1]}x{size[0]} images ({gist(failures[0])}); "
            f"check {option('size')} and {option('channels')}."
        )
    native = {shape[1:] for shape in native_shapes(images)} if images is not None else set()
    if len(native) == 1 and max(max(native)) <= 512 and (found := working(list(native))):
        reason = "the images' own size"
    elif len(found := working([(side, side) for side in _USUAL_SIDES])) == 1:
        reason = "the only usual size that the model runs on"
    else:
        raise UntrojanError(
            f"Nothing says what size of image the model was trained on; add {option('size')}, "
            f"such as {option('size', 224)}."
        )
    return found[0], [f"No {option('size')} was given, so {found[0].width}x{found[0].height} was used: {reason}."]


def _option(mean: Numbers, std: Numbers) -> str:
    rounded = {name: tuple(float(f"{n:.4g}") for n in numbers) for name, numbers in (("mean", mean), ("std", std))}
    return " ".join(option(name, numbers) for name, numbers in rounded.items())


def choose_preset(classifier: Classifier, images: Images) -> tuple[Preprocessing, str]:
    """The usual normalisation under which the model is most accurate, and a note that says so."""
    geometry, upsample = classifier.geometry, classifier.preprocessing.upsample
    sample = None if images is None else load_images(images, geometry, min(_JUDGING_IMAGES, 6 * classifier.batch))
    truth = sample and match_labels(sample, classifier.labels, classifier.classes)
    if sample is None or not truth or truth.classes is None:
        usual = "; ".join(f"{_option(*PRESETS[name])} for {name}" for name in ("0-1", "-1 to 1", "0-255", "ImageNet"))
        lacking = (
            f"the images' classes do not match the model's (see {option('labels')})"
            if truth and truth.mismatch
            else "there are no labelled images"
        )
        raise UntrojanError(
            f"Nothing says how the model's input is normalised, and {lacking} to find out from; "
            f"add {option('mean')} and {option('std')} ({usual})."
        )
    known = truth.classes != UNLABELLED
    pixels, classes = sample.pixels[known], truth.classes[known].to(classifier.device)
    trials = []
    for name, (mean, std) in PRESETS.items():
        if len(mean) <= geometry.channels:
            trial = Preprocessing(geometry, mean, std, f"the {name} preset, chosen by accuracy", upsample)
            classifier.model.preprocess = Preprocess(trial).to(classifier.device)
            logits = classifier(pixels)
            right = (logits.argmax(1) == classes).float().mean().item()
            trials.append((right, -nn.functional.cross_entropy(logits, classes).item(), name, trial))
    accuracy, _, name, best = max(trials, key=lambda trial: trial[:2])
    chance = 1 / classifier.classes
    if accuracy < chance + 0.2 * (1 - chance):
        raise UntrojanError(
            f"No usual normalisation gets the model past {accuracy:.0%} on these images; "
            f"give {option('mean')} and {option('std')}, "
            "and check that the images are of the model's classes."
        )
    return best, (
        f"No {option('mean')} and {option('std')} were given, "
        f"so the {name} preset was used ({_option(best.mean, best.std)}): "
        f"it was the most accurate, at {accuracy:.0%} on {len(pixels)} images."
    )
