"""A Python function from a batch of images to scores or labels."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.formats.loaded import Stated
from untrojan.images.generated import generated_images
from untrojan.images.geometry import Geometry
from untrojan.images.imageset import Images, load_images, native_shapes
from untrojan.models.black_box import BlackBox, Function
from untrojan.models.classifier import Classifier
from untrojan.models.origin import Origin
from untrojan.models.preprocessing import Preprocess, Preprocessing

_FIRST_IMAGES = 32


def load_function(function: Function, given: Stated, images: Images, labels: Sequence[str] | None) -> Classifier:
    """It gets pixels from 0 to 1, unless a normalisation is given, and at the images' own size, unless one is."""
    shapes = native_shapes(images) if images is not None else set()
    sizes = {given.size} if given.size else {shape[1:] for shape in shapes}
    if len(sizes) != 1:
        raise UntrojanError(
            f"Nothing says what size of image the function takes; add it, such as {option('size', 224)}."
        )
    geometry = Geometry(given.channels or max(shapes, default=(3,))[0], *sizes.pop())
    source = "stated by the user" if given.mean else "left to the function"
    preprocessing = Preprocessing(geometry, given.mean or (0.0,), given.std or (1.0,), source, bgr=bool(given.bgr))
    first = (
        generated_images(geometry, _FIRST_IMAGES, 0) if images is None else load_images(images, geometry, _FIRST_IMAGES)
    )
    task = given.task or "classification"
    box = BlackBox(function, Preprocess(preprocessing)(first.pixels), task, labels)
    # Its answers are all that can be known of it.
    origin = Origin("function", hashlib.sha256(box.first_answers.tobytes()).hexdigest(), _save, native=False, task=task)
    name = getattr(function, "__name__", type(function).__name__)
    return Classifier(name, box, preprocessing, origin, torch.device("cpu"))


def _save(_network: nn.Module, _path: Path) -> None:
    raise UntrojanError("A function has no weights to save.")
