"""One loader for every kind of model."""

import copy
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, get_args

import numpy as np
import torch
from torch import nn

from untrojan.core import limits
from untrojan.core.errors import UntrojanError, explained
from untrojan.core.files import PathLike
from untrojan.core.options import option
from untrojan.core.seeding import seeded
from untrojan.core.tasks import Task
from untrojan.formats.base_models import as_base, named_base
from untrojan.formats.choose_output import choose_output
from untrojan.formats.choose_task import choose_task
from untrojan.formats.folders import is_model_folder, load_folder, weights_files
from untrojan.formats.functions import load_function
from untrojan.formats.hub import download
from untrojan.formats.inventory import inventory
from untrojan.formats.keras_files import load_keras
from untrojan.formats.loaded import Loaded, Request, Stated
from untrojan.formats.names import KERAS_ENDINGS, hub_name, other_format
from untrojan.formats.onnx_files import load_onnx
from untrojan.formats.pipelines import declared_size, stated_by_timm
from untrojan.formats.settle import first_preprocessing, settle
from untrojan.formats.torch_files import load_torch_file
from untrojan.formats.trials import Trials
from untrojan.formats.weights import save_state
from untrojan.images.imageset import Images
from untrojan.images.label_files import given_labels
from untrojan.models.black_box import BlackBox, Function
from untrojan.models.classifier import Classifier
from untrojan.models.origin import Origin, hash_state
from untrojan.models.precision import choose_device
from untrojan.models.preprocessing import Numbers, Preprocessing

type Model = Classifier | nn.Module | PathLike | Function
_log = logging.getLogger(__name__)
_LOADERS = {".onnx": load_onnx} | dict.fromkeys(KERAS_ENDINGS, load_keras)


class LoadOptions(TypedDict, total=False):
    """The keywords of `load` that every command takes too."""

    arch: str | None
    task: Task | None
    mean: float | Sequence[float] | str | None
    std: float | Sequence[float] | str | None
    size: int | Sequence[int] | str | None
    channels: int | None
    labels: Sequence[str] | PathLike | None
    bgr: bool | None
    output: str | int | None
    weights: str | None
    base: nn.Module | PathLike | None
    trust_code: bool
    device: str | torch.device | None


def load(
    model: Model,
    *,
    arch: str | None = None,
    task: Task | None = None,
    mean: float | Sequence[float] | str | None = None,
    std: float | Sequence[float] | str | None = None,
    size: int | Sequence[int] | str | None = None,
    channels: int | None = None,
    labels: Sequence[str] | PathLike | None = None,
    bgr: bool | None = None,
    output: str | int | None = None,
    weights: str | None = None,
    base: nn.Module | PathLike | None = None,
    trust_code: bool = False,
    device: str | torch.device | None = None,
    images: Images = None,
    needs_input: bool = True,
) -> Classifier:
    """Read a model, so that it can be given to several commands. A module is copied, never changed.

    Args:
        model: A module, a model file or folder, a Hugging Face name, or a loaded `Classifier`. Or a black box: a
            function from a tensor [N, C, H, W] in [0, 1] to scores, or to labels alone.
        arch: For a file of weights alone: "timm:NAME", "torchvision:NAME", or "FILE.py:FACTORY", which runs that file.
        task: "classification", "multi-label" or "embedding". The default is what the model's files show.
        mean: Subtracted from pixels on the 0-1 scale: one number, or one for each of red, green and blue.
        std: The pixels are then divided by this.
        size: The side of the model's input, or its height and width.
        channels: 1 for grey input, 3 for colour.
        labels: The class names, or a file that holds them. They make a zero-shot classifier of CLIP or SigLIP.
        bgr: The network takes blue first. `mean` and `std` stay in RGB order.
        output: Which of several outputs holds the class scores, by name or position.
        weights: Which one to use of several sets of weights in the files. By default a scan judges them all.
        base: The trusted model that this one was fine-tuned from. A scan uses it as a control, and a lone
            adapter is loaded onto it.
        trust_code: Load files that can run code, such as pickled modules.
        device: Such as "cpu" or "cuda". The default is a GPU if there is one.
        images: Images on which to choose a size or normalisation that nothing states, and to check a stated one.
        needs_input: False leaves an unstated normalisation unsettled, for work on the weights alone.

    Examples:
        >>> classifier = untrojan.load("model.pth", arch="timm:resnet18", size=224, mean=0.5, std=0.5)
        >>> classifier(torch.rand(2, 3, 224, 224))
    """
    given_options = {name: value for name, value in locals().items() if name in LoadOptions.__annotations__}
    given_options = {
        name: value for name, value in given_options.items() if value is not None and (value or name != "trust_code")
    }
    if isinstance(model, Classifier):
        if given_options.keys() - {"trust_code"}:
            raise UntrojanError("The model is already loaded; give its options to untrojan.load.")
        return model
    if (mean is None) != (std is None):
        raise UntrojanError(f"{option('mean')} and {option('std')} go together; give both.")
    given = Stated(_numbers(mean, "mean"), _numbers(std, "std"), _size(size), channels, bgr=bgr, task=task)
    if task not in (None, *get_args(Task)):
        raise UntrojanError(f"There is no task called {task}; choose one of {', '.join(get_args(Task))}.")
    if not isinstance(model, nn.Module | str | os.PathLike):
        return _from_function(model, given, images, labels, given_options)
    fetch_base = partial(_base_folder, os.fspath(base), trust_code) if isinstance(base, str | os.PathLike) else None
    request = Request(arch, given, trust_code, base=fetch_base, labels=labels)
    chosen_device = choose_device(device)
    name = type(model).__name__ if isinstance(model, nn.Module) else os.fspath(model)
    with seeded(0), explained(f"{name} cannot be loaded", "check that it is a complete image classifier"):
        sets = _distinct([_from_module(model)] if isinstance(model, nn.Module) else _from_name(name, request), weights)
        first, stated = sets[0], given.over(sets[0].stated)
        _log.info("Read %s as %s from %s", name, first.origin.format, ", ".join(first.origin.files) or "memory")
        source = "stated by the user" if given.mean else "stated by the model" if stated.mean else "not stated"
        preprocessing = first_preprocessing(first.network.eval(), stated, images, source)
        sample = torch.rand(3, *preprocessing.network_shape, device="cpu")
        chosen_output, notes = choose_output(first.network, sample, output)
        chosen_task, why = (
            (stated.task, []) if stated.task else choose_task(first.network, sample, chosen_output, first.origin.native)
        )
        notes += why
        typed = {keyword: text for keyword, value in given_options.items() if (text := _as_typed(keyword, value))}

        def classifier_of(one: Loaded, preprocessing: Preprocessing, notes: list[str]) -> Classifier:
            origin = replace(one.origin, output=chosen_output, options=typed, task=chosen_task)
            classifier = Classifier(name, one.network, preprocessing, origin, chosen_device, notes=[*one.notes, *notes])
            classifier.labels = _labels(labels, stated, classifier)
            return classifier

        classifier = classifier_of(first, preprocessing, notes)
        if needs_input:
            trials = Trials(classifier, images if chosen_task == "classification" else None)
            size_stated = bool(stated.size or declared_size(first.network))
            preprocessing, more = settle(trials, size_stated, bool(stated.mean and stated.std))
            notes += more
            classifier = classifier_of(first, preprocessing, notes) if trials.were_run or more else classifier
        classifier.other_sets = [classifier_of(one, preprocessing, notes) for one in sets[1:]]
        if base is not None:
            trusted = _load_base(base, replace(request, any_head=True, base=None, labels=None), classifier)
            for one in (classifier, *classifier.other_sets):
                one.base = trusted
        return classifier


def _distinct(sets: list[Loaded], wanted: str | None) -> list[Loaded]:
    """The sets of weights that differ, or the one wanted. Each records the files of all."""
    digests = {name: digest for one in sets for name, digest in one.origin.files.items()}
    names = [str(one.origin.weight_set) for one in sets]
    if wanted is not None:
        if wanted not in names:
            raise UntrojanError(f"There is no set of weights called {wanted}; the files hold {', '.join(names)}.")
        return [sets[names.index(wanted)]]
    if len(sets) > 1:
        by_hash = {hash_state(one.network): one for one in reversed(sets)}
        sets = [one for one in sets if any(one is kept for kept in by_hash.values())]
    several = len(sets) > 1
    return [
        replace(one, origin=replace(one.origin, files=digests, weight_set=one.origin.weight_set if several else None))
        for one in sets
    ]


def _from_function(function: Function, given: Stated, images: Images, labels: Any, options: dict) -> Classifier:
    if not callable(function):
        raise UntrojanError(f"A {type(function).__name__} is no model; give a module, a path, a name or a function.")
    if unused := options.keys() & {"arch", "output", "weights", "base"}:
        raise UntrojanError(f"{option(min(unused))} does not apply to a function; leave it out.")
    with seeded(0):
        classifier = load_function(function, given, images, given_labels(labels))
    box = classifier.network
    assert isinstance(box, BlackBox)
    named = box.names if box.gives_labels and isinstance(box.names[0], str) else None
    classifier.labels = named or _labels(labels, given, classifier)  # type: ignore[assignment]
    return classifier


def _from_module(module: nn.Module) -> Loaded:
    network = copy.deepcopy(module.module if isinstance(module, nn.DataParallel) else module).cpu().float()
    origin = Origin("module", hash_state(network), save_state, native=not isinstance(network, torch.jit.ScriptModule))
    settings, classes = getattr(network, "pretrained_cfg", {}), getattr(network, "num_classes", None)
    if getattr(getattr(network, "config", None), "problem_type", None) == "multi_label_classification":
        return Loaded(network, origin, Stated(task="multi-label"))
    # timm attaches these settings to every model it builds; with another head they are only defaults.
    if not settings or classes not in (0, settings.get("num_classes")):
        return Loaded(network, origin, Stated())
    stated = Stated(size=declared_size(network), task=None if classes else "embedding").over(stated_by_timm(settings))
    return Loaded(
        network, origin, stated, ("What was not given about the input was taken from timm's pretrained_cfg.",)
    )


def _from_name(name: str, request: Request) -> list[Loaded]:
    path = Path(name)
    if remote := hub_name(name):
        folder = download(*remote, request.trust_code)
        return [
            replace(one, origin=replace(one.origin, revision=folder.name)) for one in _suggesting_base(folder, request)
        ]
    if not path.exists():
        cause = "is a link to nothing" if path.is_symlink() else "does not exist"
        raise UntrojanError(f"{name} {cause}; give a model file, a model folder or a Hugging Face name.")
    if refusal := other_format(path):
        raise refusal
    if path.is_dir():
        sets = _suggesting_base(path, request)
        left = [str(one.relative_to(path)) for one in inventory(path) if one != path]
        notes = (f"The folder also holds {', '.join(left)}, which this result says nothing about.",) if left else ()
        return [replace(one, notes=(*one.notes, *notes)) for one in sets]
    if not path.is_file():
        raise UntrojanError(f"{name} is not an ordinary file; give a model file or folder.")
    limits.check(path.stat().st_size, limits.MODEL_BYTES, f"The size in bytes of {path}")
    if request.arch is None and is_model_folder(path.parent) and path in weights_files(path.parent):
        return load_folder(path.parent, request, first=path)
    return _LOADERS.get(path.suffix.lower(), load_torch_file)(path, request)


def _suggesting_base(folder: Path, request: Request) -> list[Loaded]:
    named = None if request.base else named_base(folder)
    note = f"The model names its base. If you trust that, add {option('base', named)} for a surer scan."
    return [replace(one, notes=(*one.notes, note)) if named else one for one in load_folder(folder, request)]


def _load_base(base: nn.Module | PathLike, request: Request, classifier: Classifier) -> Classifier:
    name = type(base).__name__ if isinstance(base, nn.Module) else os.fspath(base)
    with explained(f"The base {name} cannot be used", "give the model that this one was fine-tuned from"):
        loaded = _from_module(base) if isinstance(base, nn.Module) else _from_name(name, request)[0]
        return as_base(name, loaded, classifier)


def _base_folder(name: str, trust_code: bool) -> Path:
    return download(*remote, trust_code) if (remote := hub_name(name)) else Path(name)


def _as_typed(keyword: str, value: Any) -> str | None:
    """An option's value as the command line takes it. A list of labels has no such form."""
    if isinstance(value, str | os.PathLike | bool | int | float | torch.device):
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    return (
        None
        if keyword in ("labels", "base")
        else ("x" if keyword == "size" else ",").join(map(str, np.ravel(value).tolist()))
    )


def _numbers(value: Any, keyword: str) -> Numbers | None:
    if value is None:
        return None
    with explained(
        f"{option(keyword, value)} is not understood", "give one number, or one for each channel with commas"
    ):
        parts = [float(part) for part in re.split(r"[,\s]+", value.strip("()[] "))] if isinstance(value, str) else value
        return tuple(torch.as_tensor(parts, dtype=torch.float64).view(-1).tolist())


def _size(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    with explained(f"{option('size', value)} is not understood", "give one number, or HEIGHTxWIDTH"):
        parts = re.split(r"[xX,]", value) if isinstance(value, str) else [value] if isinstance(value, int) else value
        height, width = map(int, parts * 2 if len(parts) == 1 else parts)
    limits.check(max(height, width), limits.INPUT_SIDE, option("size"))
    return height, width


def _labels(given: Sequence[str] | PathLike | None, stated: Stated, classifier: Classifier) -> Sequence[str] | None:
    if classifier.task == "embedding":
        if given is not None:
            raise UntrojanError(
                f"{classifier.name} gives an embedding, which has no {option('labels')}; leave them out."
            )
        return None
    own = stated.labels if stated.labels and len(stated.labels) == classifier.classes else None
    return given_labels(given, classifier.classes) or own
