"""Settling how a model is fed. What nothing states is chosen by evidence and said, or the command stops."""

from dataclasses import replace

import torch
from torch import nn

from untrojan.core.errors import UntrojanError, gist
from untrojan.core.options import option
from untrojan.formats.loaded import Stated
from untrojan.formats.pipelines import declared_size
from untrojan.formats.trials import Trials
from untrojan.images.geometry import Geometry
from untrojan.images.imageset import Images, native_shapes
from untrojan.models.hooks import restored
from untrojan.models.preprocessing import PRESETS, Preprocessing

_USUAL_SIDES = (28, 32, 48, 64, 96, 128, 224)
_SMALL_NETWORK = 10**6  # parameters; such a one is tried at no more than 96 px, unless the images are larger
_DISTINCT_PRESETS = ("0-1", "-1 to 1", "ImageNet", "0-255", "Caffe", "MNIST")
_AS_INFORMATIVE = 0.8
_WORKS = 0.2  # of the way from chance to perfect


def first_preprocessing(network: nn.Module, stated: Stated, images: Images, origin: str) -> Preprocessing:
    """What is stated, at a size that the network runs on. `settle` then weighs what was not stated."""
    convolution = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    known = stated.channels or (convolution and convolution.in_channels in (1, 3) and convolution.in_channels)
    size = stated.size or declared_size(network)
    failures: list[Exception] = []
    for height, width in [size] if size else _sizes(network, images):
        for channels in [known] if known else [3, 1]:
            geometry = Geometry(
                channels, height, width, stated.crop, stated.interpolation or "bilinear", stated.resizer
            )
            mean, std = stated.mean or (0.0,), stated.std or (1.0,)
            trial = Preprocessing(geometry, mean, std, origin, stated.upsample, bool(stated.bgr))
            if (failure := _failure(network, trial)) is None:
                return trial
            failures.append(failure)
    if not size:
        raise _no_size()
    raise UntrojanError(
        f"The model does not classify {size[1]}x{size[0]} images ({gist(failures[0])}); "
        f"check {option('size')} and {option('channels')}."
    )


def settle(trials: Trials, size_stated: bool, normalisation_stated: bool) -> tuple[Preprocessing, list[str]]:
    """The preprocessing to use, with a note on each choice."""
    chosen, notes = trials.first, []
    if not size_stated:
        chosen, note = _choose_size(trials, chosen, normalisation_stated)
        notes.append(
            f"No {option('size')} was given, so {chosen.geometry.width}x{chosen.geometry.height} was used: {note}."
        )
    if not normalisation_stated:
        chosen = _choose_preset(trials, chosen)
        notes.append(
            f"No {option('mean')} and {option('std')} were given, so {chosen.origin} was used ({_options(chosen)}): "
            f"it was the most accurate, at {trials.accuracy(chosen):.0%} on {trials.count} images."
        )
    if trials.accuracy(chosen) is not None:
        _refuse_if_outdone(trials, chosen, normalisation_stated, size_stated)
    return chosen, notes


def _failure(network: nn.Module, preprocessing: Preprocessing) -> Exception | None:
    try:
        with torch.no_grad(), restored(network):
            network(torch.zeros(2, *preprocessing.network_shape, device=_device(network)))
    except Exception as error:  # users' networks fail in their own ways
        return error
    return None


def _device(network: nn.Module) -> torch.device:
    return next(network.parameters(), torch.empty(0, device="cpu")).device


def _native_size(images: Images) -> tuple[int, int] | None:
    sizes = {shape[1:] for shape in native_shapes(images)} if images is not None else set()
    return min(sizes) if len(sizes) == 1 and max(min(sizes)) <= 512 else None


def _sizes(network: nn.Module, images: Images) -> list[tuple[int, int]]:
    native = _native_size(images)
    small = native and sum(weight.numel() for weight in network.parameters()) < _SMALL_NETWORK
    usual = [(side, side) for side in _USUAL_SIDES if not (native and small) or side <= max(96, *native)]
    return list(dict.fromkeys([*([native] if native else []), *usual]))


def _at_other_sizes(trials: Trials, like: Preprocessing) -> list[Preprocessing]:
    sizes = [size for size in _sizes(trials.network, trials.images) if size != like.geometry.shape[1:]]
    others = [replace(like, geometry=replace(like.geometry, height=h, width=w, resizer=None)) for h, w in sizes]
    return [one for one in others if not like.upsample and _failure(trials.network, one) is None]


def _with_presets(like: Preprocessing, names: tuple[str, ...]) -> list[Preprocessing]:
    return [
        replace(like, mean=mean, std=std, bgr=like.bgr or name == "Caffe", origin=f"the {name} preset")
        for name, (mean, std) in PRESETS.items()
        if name in names and len(mean) <= like.geometry.channels
    ]


def _no_size(seen: str = "") -> UntrojanError:
    return UntrojanError(
        f"Nothing says what size of image the model was trained on{seen}; add it, such as {option('size', 224)}."
    )


def _choose_size(trials: Trials, first: Preprocessing, normalisation_stated: bool) -> tuple[Preprocessing, str]:
    sized = [first, *_at_other_sizes(trials, first)]
    if len(sized) == 1:
        return first, "the model runs on no other usual size"
    if trials.images is None:
        raise _no_size()
    fed = (
        sized if normalisation_stated else [one for size in sized for one in _with_presets(size, _DISTINCT_PRESETS[:4])]
    )
    best = max(fed, key=trials.glance)
    if trials.accuracy(best) is not None:
        rivals = [replace(best, geometry=one.geometry) for one in sized]
        best = max(sorted(rivals, key=trials.glance, reverse=True)[:3], key=trials.merit)
        return replace(first, geometry=best.geometry), "it was the most accurate"
    if first.geometry.shape[1:] != _native_size(trials.images):
        raise _no_size()
    if trials.glance(replace(best, geometry=first.geometry)) < _AS_INFORMATIVE * trials.glance(best):
        raise _no_size(f", and it tells the images apart better at {best.geometry.height} px than at their own size")
    return first, "the images' own size, at which the model tells them apart as well as at any usual one"


def _choose_preset(trials: Trials, like: Preprocessing) -> Preprocessing:
    presets = _with_presets(like, tuple(PRESETS))
    best = max(sorted(presets, key=trials.glance, reverse=True)[:4], key=trials.merit) if trials.labelled else like
    accuracy, chance = trials.accuracy(best), 1 / trials.classes
    if accuracy is None:
        usual = "; ".join(f"{_options(one)} for {one.origin}" for one in _with_presets(like, _DISTINCT_PRESETS[:4]))
        lacking = f"the images' classes do not match the model's (see {option('labels')})"
        lacking = lacking if trials.labelled else "there are no labelled images"
        lacking = lacking if trials.classifier.task == "classification" else "it has no accuracy"
        raise UntrojanError(
            f"Nothing says how the model's input is normalised, "
            f"and {lacking} "
            f"to find out from; add {option('mean')} and {option('std')} ({usual})."
        )
    if accuracy < chance + _WORKS * (1 - chance):
        raise UntrojanError(
            f"No usual normalisation gets the model past {accuracy:.0%} on these images; "
            f"give {option('mean')} and {option('std')}, and check that the images are of the model's classes."
        )
    return best


def _refuse_if_outdone(trials: Trials, chosen: Preprocessing, check_presets: bool, check_sizes: bool) -> None:
    if not trials.leaves_room(chosen):
        return
    rivals = [replace(chosen, bgr=not chosen.bgr)] if chosen.geometry.channels == 3 else []
    rivals += _with_presets(replace(chosen, bgr=False), _DISTINCT_PRESETS) if check_presets else []
    rivals += _at_other_sizes(trials, chosen) if check_sizes else []
    if better := [one for one in rivals if trials.is_far_better(one, chosen)]:
        best = max(better, key=trials.merit)
        change = (
            _options(best)
            if best.geometry == chosen.geometry
            else option("size", f"{best.geometry.height}x{best.geometry.width}")
        )
        change += " and RGB order" * (chosen.bgr and not best.bgr)
        raise UntrojanError(
            f"The model gets {trials.accuracy(chosen):.0%} of the images right as it is fed now, and "
            f"{trials.accuracy(best):.0%} with {change}; give that, or images without labels to skip this check."
        )


def _options(preprocessing: Preprocessing) -> str:
    rounded = {name: tuple(float(f"{one:.4g}") for one in getattr(preprocessing, name)) for name in ("mean", "std")}
    return " ".join(
        [*(option(*pair) for pair in rounded.items()), *([option("bgr", True)] if preprocessing.bgr else [])]
    )
