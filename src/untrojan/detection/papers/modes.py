"""Trigger modes: the many different patches that open one backdoor."""

import time
from typing import Any, Unpack

from untrojan.core.errors import UntrojanError
from untrojan.core.seeding import seeded
from untrojan.detection.papers import sts
from untrojan.formats.load import LoadOptions, Model, load
from untrojan.images.imageset import Images, load_images
from untrojan.inversion.subject import Subject
from untrojan.results.scan import Modes, ModesResult
from untrojan.triggers import Patch
from untrojan.triggers.given import TriggerLike, given_backdoor

_WORKS = 0.9
_MOST_CLUSTERS = 8


def trigger_modes(
    model: Model,
    images: Images,
    patch_size: int,
    *,
    restarts: int = 50,
    known: TriggerLike | None = None,
    seed: int = 0,
    **load_options: Unpack[LoadOptions],
) -> ModesResult:
    """Search for a patch from many starts, and cluster those that work.

    Args:
        model: A module, a model file or folder, a Hugging Face name, or a loaded `Classifier`.
        images: Clean images: a path, tensor, array, `(images, labels)` pair, Dataset or DataLoader.
        patch_size: The patch's side in pixels.
        restarts: How many searches to run.
        known: A known trigger, which is only compared with the outcome.
        seed: The same seed gives the same result.
        **load_options: How to read and feed the model: the keywords of `untrojan.load`, such as `mean` and `std`.

    Examples:
        >>> modes = untrojan.trigger_modes("model/", "photos/", patch_size=4)
        >>> modes.sample(10)
    """
    started = time.perf_counter()
    classifier = load(model, images=images, **load_options)
    classifier.check_classifies("trigger_modes")
    pixels = load_images(images, classifier.geometry, 1024, seed).pixels
    with seeded(seed, classifier.device):
        found = find_modes(Subject.of(classifier, pixels, len(pixels) // 4), patch_size, restarts)
    if found is None:
        raise UntrojanError(f"No {patch_size}-pixel patch works on {_WORKS:.0%} of the images; try a larger size.")
    modes, target = found
    compared = {} if known is None else _nearest(modes, given_backdoor(known, classifier.geometry.shape).trigger)
    return ModesResult(
        **dict(modes) | compared,
        model=classifier.name,
        target=target,
        target_name=classifier.label(target),
        seconds=time.perf_counter() - started,
        seed=seed,
    )


def find_modes(subject: Subject, side: int, restarts: int) -> tuple[Modes, int] | None:
    """The modes of the class that most working patches lead to, and that class."""
    from sklearn.decomposition import PCA

    patches = sts.reverse_engineer(subject, side, True, restarts, steps=120, images=8)
    predicted = sts.predictions(subject, patches, 64)
    targets = predicted.mode(1).values
    working = (predicted == targets[:, None]).float().mean(1) >= _WORKS
    if not working.any():
        return None
    target = int(targets[working].mode().values)
    patches = patches[working & (targets == target)].to("cpu")
    points = patches.pattern.flatten(1).numpy()
    flat = PCA(2, svd_solver="full").fit_transform(points).tolist() if min(points.shape) > 2 else [(0, 0)] * len(points)
    return Modes(restarts=restarts, patches=patches, clusters=_clusters(points), coordinates=flat), target


def _clusters(points: Any) -> list[int]:
    """k-means, with the k of the best silhouette."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    options = [
        KMeans(k, n_init=4, random_state=0).fit_predict(points) for k in range(2, min(_MOST_CLUSTERS + 1, len(points)))
    ]
    return max(options, key=lambda found: silhouette_score(points, found)).tolist() if options else [0] * len(points)


def _nearest(modes: Modes, known: Any) -> dict[str, Any]:
    if isinstance(known, Patch):
        rows, columns = (known.mask[0, 0] > 0).nonzero().T
        pattern = known.pattern[..., rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        if pattern.shape[1:] == modes.patches.pattern.shape[1:]:
            error, nearest = (modes.patches.pattern - pattern).square().mean((1, 2, 3)).sqrt().min(0)
            return {"nearest_rmse": error.item(), "nearest": int(nearest), "known": pattern}
    raise UntrojanError("The known trigger is not a patch of the size searched; give the same patch_size.")
