"""transformers' model folders, loaded by its own classes and image processors, with any peft adapter."""

import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from untrojan.core.errors import UntrojanError, require
from untrojan.formats.budget import WithinBudget, read_config
from untrojan.formats.checkpoints import State, read_checkpoint
from untrojan.formats.loaded import Loaded, Request, Stated, refuse_code, refuse_kind
from untrojan.formats.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from untrojan.formats.pipelines import stated_by
from untrojan.formats.timm_folders import HEADLESS, check_timm_config
from untrojan.formats.weights import hashed
from untrojan.models.origin import Origin

_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_RUNS_CODE = {
    "auto_map": "its own modelling code",
    "quantization_config": "a quantisation scheme with kernels of its own",
    "configuration_files": "a pointer to another config",
}
_KINDS = {
    "Detection": "an object detector",
    "Segmentation": "a segmentation model",
    "LM": "a language model",
    "Generation": "a generative model",
    "SequenceClassification": "a language model",
}
_MERGEABLE = ("LORA", "ADALORA", "LOHA", "LOKR", "IA3", "OFT")


@dataclass(frozen=True)
class _Processed:
    processor: Any

    def __call__(self, picture: Image.Image) -> Tensor:
        return self.processor(picture, return_tensors="pt")["pixel_values"][0]


def load_transformers(weights: Path, request: Request, classes: int | None = None) -> Loaded:
    """With `classes`, the model gets a new head of that size, for an adapter to fill."""
    transformers, folder = require("transformers", "transformers"), weights.parent
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _check_config(folder, request)
    config = transformers.AutoConfig.from_pretrained(
        folder, trust_remote_code=request.trust_code, local_files_only=True
    )
    config._attn_implementation = None  # a config may name a kernel to download and run
    vars(config).pop("transformers_weights", None)
    if new_head := classes is not None:
        config.num_labels = classes
    state: State = read_checkpoint(weights, Request())
    with torch.device("meta"), WithinBudget.of(folder, {"": state}):
        empty = transformers.AutoModelForImageClassification.from_config(config, trust_remote_code=request.trust_code)
    # The weights are handed over, so that the library reads no file that is not hashed.
    network, report = _saved_class(transformers, config, type(empty)).from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=torch.float32,
        ignore_mismatched_sizes=new_head,
        output_loading_info=True,
    )
    missing = {key for key in report["missing_keys"] if not ((new_head or request.any_head) and _is_head(key))}
    if missing or not config.num_labels:
        if all(map(_is_head, missing)):
            raise refuse_kind(folder, HEADLESS)
        raise UntrojanError(f"{folder} lacks the weight {min(missing)}; give a trained classifier.")
    processors = [folder / name for name in _PROCESSORS if (folder / name).is_file()]
    code = sorted(folder.glob("*.py")) if request.trust_code else []
    sha256, digests = hashed([weights], [folder / CONFIG, *processors, *code])
    origin = Origin("transformers", sha256, partial(_save, processors), (), arch=config.model_type, files=digests)
    return Loaded(network, origin, _stated(config, folder, request))


def _is_head(key: str) -> bool:
    return any(part in key for part in ("classifier", "head", "fc."))


def _saved_class(transformers: Any, config: Any, usual: type) -> Any:
    """A model type may have several classifiers, such as DeiT with and without its teacher's head."""
    named = [name for name in config.architectures or () if name.startswith(usual.__name__.removesuffix("WithTeacher"))]
    return getattr(transformers, named[0], usual) if named and usual.__module__.startswith("transformers.") else usual


def _check_config(folder: Path, request: Request) -> None:
    config = read_config(folder / CONFIG)
    for key, what in _RUNS_CODE.items():
        if config.get(key) and not request.trust_code:
            raise refuse_code(folder, what)
    if config.get("problem_type") in ("multi_label_classification", "regression"):
        raise refuse_kind(folder, f"a {config['problem_type'].removesuffix('_classification').replace('_', '-')} model")
    for name in config.get("architectures") or ():
        if kinds := [kind for mark, kind in _KINDS.items() if mark in name.partition("For")[2]]:
            raise refuse_kind(folder, kinds[0])
    if config["model_type"] == "timm_wrapper":
        check_timm_config(config, folder / CONFIG)


def _stated(config: Any, folder: Path, request: Request) -> Stated:
    labels = [config.id2label[index] for index in range(config.num_labels)]
    vision = getattr(config, "vision_config", config)
    side, channels = getattr(vision, "image_size", None), getattr(vision, "num_channels", None)
    stated = Stated(
        size=(side, side) if isinstance(side, int) else side and tuple(side),
        channels=channels,
        labels=None if labels[0] == "LABEL_0" or len(labels) == 1 else labels,
    )
    settings = [read_config(folder / name) for name in _PROCESSORS if (folder / name).is_file()]
    if not settings and not getattr(config, "pretrained_cfg", None):
        return stated
    loader = require("transformers", "transformers").AutoImageProcessor
    processor = loader.from_pretrained(folder, trust_remote_code=request.trust_code, local_files_only=True)
    return stated_by(_Processed(processor), 1 if channels == 1 else 3).over(stated)


def _save(processors: list[Path], network: Any, path: Path) -> None:
    network.save_pretrained(path)
    for processor in processors:
        shutil.copyfile(processor, path / processor.name)


def load_with_adapter(folder: Path, base_weights: Path, request: Request) -> list[Loaded]:
    """The base with each of the folder's adapter files merged into it."""
    peft, settings = require("peft", "peft"), read_config(folder / ADAPTER_CONFIG)
    if (settings.get("peft_type") not in _MERGEABLE or settings.get("megatron_config")) and not request.trust_code:
        raise refuse_code(folder, f"an adapter of type {settings.get('peft_type')} or with modules of its own")
    if not (paths := [folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()]):
        raise UntrojanError(f"{folder} holds {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS[0]}; copy the whole adapter.")
    sets = []
    for path in paths:
        state = read_checkpoint(path, Request())
        heads = [len(one) for key, one in state.items() if key.endswith("classifier.weight")]
        base = load_transformers(base_weights, request, heads[0] if heads and base_weights.parent != folder else None)
        with WithinBudget.of(folder, {"": state, "base": base.network.state_dict()}):
            adapted = peft.PeftModel(base.network, peft.PeftConfig.from_pretrained(folder))
        if unused := peft.set_peft_model_state_dict(adapted, state).unexpected_keys:
            raise UntrojanError(f"The adapter in {folder} does not fit its base, which has no {unused[0]}.")
        network = adapted.merge_and_unload()
        processors = [folder / name for name in _PROCESSORS if (folder / name).is_file()]
        stated = (
            replace(_stated(network.config, folder, request), labels=base.stated.labels) if processors else base.stated
        )
        sha256, digests = hashed([base_weights, path], [folder / ADAPTER_CONFIG, *processors])
        origin = replace(base.origin, sha256=sha256, files={**base.origin.files, **digests}, weight_set=path.name)
        origin = replace(origin, save=partial(_save, processors)) if processors else origin
        sets.append(Loaded(network, origin, stated, (f"The adapter in {path.name} was merged into the weights.",)))
    return sets
