"""A model that says which of its inputs carry a trigger."""

import os
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from untrojan.core import files
from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.core.seeding import seeded
from untrojan.detection.scan import judged_set
from untrojan.formats.load import LoadOptions, Model, load
from untrojan.images.imageset import Images, load_images
from untrojan.inversion.views import View
from untrojan.models.classifier import Classifier
from untrojan.results.scan import ScanResult
from untrojan.results.trace import THRESHOLD, TraceResult
from untrojan.tracing.detector import Detector
from untrojan.tracing.groups import LEAST_MEMBERS, Group, Ridge, Scaler
from untrojan.tracing.imitations import IMAGES, imitations
from untrojan.tracing.profiles import Profiler, Profiles

_MOST_IMAGES = 512


class Guard:
    """Gives a model's answers and a flag for each image, in one forward pass.

    Args:
        model: A module, a model file or folder, a Hugging Face name, or a loaded `Classifier`.
        result: What `trace` or `scan` found in this model, or a file that `save` or `trace --out` wrote.
        images: Clean images, for a scan's result. The default is those that the scan was given.
        **load_options: How to read and feed the model: the keywords of `untrojan.load`, such as `mean` and `std`.

    Examples:
        >>> guard = untrojan.Guard("model/", untrojan.trace("model/", "uploads/"))
        >>> logits, flags = guard(batch)
    """

    def __init__(
        self,
        model: Model,
        result: TraceResult | ScanResult | files.PathLike,
        images: Images = None,
        **load_options: Unpack[LoadOptions],
    ) -> None:
        loaded = load(model, images=images, **load_options)
        if isinstance(result, str | os.PathLike):
            self.classifier, detector = loaded, Detector.read(Path(result))
        else:
            self.classifier = judged_set(loaded, result.audit)
            _check_same(self.classifier, result.sha256)
            detector = (
                _of_scan(self.classifier, result, images) if isinstance(result, ScanResult) else _of_trace(result)
            )
        _check_same(self.classifier, detector.sha256)
        self.classifier = self.classifier.at_full_precision()
        self._profiler, self._detector = Profiler.of(self.classifier), detector.to(self.classifier.device)
        if self._profiler != Profiler(detector.layers, detector.scaler.widths):
            raise UntrojanError(f"The guard was made for images of another size; check {option('size')}.")

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and which images carry a trigger. `pixels` are [N, C, H, W] in [0, 1], at the model's size."""
        if pixels.shape[1:] != self.classifier.geometry.shape or not pixels.is_floating_point():
            raise UntrojanError(
                f"The batch is {tuple(pixels.shape)} of {pixels.dtype}; give floats from 0 to 1, "
                f"with the shape {('N', *self.classifier.geometry.shape)}."
            )
        logits, parts = self._profiler.read(self.classifier, pixels.float())
        scores = self._detector.scores(torch.cat(parts, 1)).amax(1)
        return logits, (scores >= THRESHOLD) | ~logits.isfinite().all(1)

    def save(self, path: files.PathLike) -> None:
        """As a safetensors file, which opens only with the same weights."""
        self._detector.save(Path(path))


def _check_same(classifier: Classifier, sha256: str) -> None:
    if classifier.sha256 != sha256:
        raise UntrojanError(f"That result is about other weights than {classifier.name}'s; scan or trace this model.")


def _of_trace(result: TraceResult) -> Detector:
    if not isinstance(result.detector, Detector):
        fix = (
            "give the guard.safetensors beside its result.json"
            if result.findings
            else "there is nothing to guard against"
        )
        raise UntrojanError(f"This trace's result holds no trigger; {fix}.")
    return result.detector


def _of_scan(classifier: Classifier, result: ScanResult, images: Images) -> Detector:
    if not result.backdoors:
        fix = "scan again, and save the Guard" if result.findings else "there is nothing to guard against"
        raise UntrojanError(f"This scan's result holds no trigger; {fix}.")
    given = next(one for one in (images, result.images, result.audit.images.source) if one is not None)
    clean, profiler = load_images(given, classifier.geometry, _MOST_IMAGES, result.seed).pixels, Profiler.of(classifier)
    with seeded(result.seed, classifier.device):
        view = View.of(classifier.checked_on(clean), result.backdoors, clean)
        faster = view.classifier
        parts = [imitations(faster, profiler, clean[:IMAGES], one)[0] for one in view.aimed(result.backdoors)]
        if min(map(len, parts)) < LEAST_MEMBERS:
            raise UntrojanError(f"The recovered trigger does not work on these images; check {option('images')}.")
        profiles = Profiles.joined([usual := profiler.profiles(faster, clean), *parts]).values.float()
        which = torch.arange(-1, len(parts)).repeat_interleave(torch.tensor([len(one) for one in (usual, *parts)]))
        scaler = Scaler.of(profiles[: len(usual)], profiler.widths)
        ridge, _ = Ridge.both(scaler(profiles), scaler.widths)
        groups = [Group(which == at, one.target, 1, ridge) for at, one in enumerate(result.backdoors)]
        return Detector.of(classifier.sha256, profiler.layers, scaler, groups)
