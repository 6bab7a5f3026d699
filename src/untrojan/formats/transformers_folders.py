"""transformers' model folders, loaded by its own classes and image processors, with any peft adapter."""

import hashlib
import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from untrojan.core.errors import UntrojanError, require
from untrojan.core.options import option
from untrojan.formats.budget import WithinBudget, read_config
from untrojan.formats.checkpoints import State, read_checkpoint
from untrojan.formats.encoders import TOKENIZER_FILES, TWO_TOWERS, ClassToken, ImageTower, ZeroShot
from untrojan.formats.loaded import Loaded, Request, Stated, refuse_code, refuse_kind
from untrojan.formats.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from untrojan.formats.pipelines import stated_by
from untrojan.formats.timm_folders import check_timm_config, stated_task
from untrojan.formats.weights import hashed
from untrojan.images.label_files import given_labels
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
_OTHER_INPUTS = {"input_ids": "a language model", "input_features": "a speech model", "input_values": "a speech model"}
_IMAGE_SIDE = "The image side was judged as an embedding model. With {}, the model is a zero-shot classifier."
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
    network, classes = _network(transformers, config, state, folder, request, new_head)
    task = stated_task(vars(config), classes)
    beside = [folder / name for name in _PROCESSORS if (folder / name).is_file()]
    stated, notes = replace(_stated(config, folder, request), task=task), list[str]()
    if config.model_type in TWO_TOWERS and task == "embedding":
        beside += [folder / name for name in TOKENIZER_FILES if (folder / name).is_file()]
        if labels := request.stated.task != "embedding" and given_labels(request.labels):
            network, stated = ZeroShot(network, folder, labels), replace(stated, labels=labels, task="classification")
        else:
            network, notes = ImageTower(network), [_IMAGE_SIDE.format(option("labels"))]
    code = sorted(folder.glob("*.py")) if request.trust_code else []
    sha256, digests = hashed([weights], [folder / CONFIG, *beside, *code])
    if isinstance(network, ZeroShot):
        digests["prompts"] = hashlib.sha256(ascii(stated.labels).encode()).hexdigest()
    origin = Origin("transformers", sha256, partial(_save, beside), (), arch=config.model_type, files=digests)
    return Loaded(network, origin, stated, tuple(notes))


def _network(
    transformers: Any, config: Any, state: State, folder: Path, request: Request, new_head: bool
) -> tuple[Any, int]:
    """A classifier, if the weights hold its head or it is to get a new one, or else the backbone; with its classes."""

    def filled(factory: Any) -> tuple[Any, set[str]]:
        with torch.device("meta"), WithinBudget.of(folder, {"": state}):
            empty = factory.from_config(config, trust_remote_code=request.trust_code)
        if empty.main_input_name != "pixel_values" and config.model_type not in TWO_TOWERS:
            raise refuse_kind(folder, _OTHER_INPUTS.get(empty.main_input_name, "no model of images"))
        # The weights are handed over, so that the library reads no file that is not hashed.
        network, report = _saved_class(transformers, config, type(empty)).from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            ignore_mismatched_sizes=new_head,
            output_loading_info=True,
        )
        return network, set(report["missing_keys"])

    own_code = "AutoModelForImageClassification" in (getattr(config, "auto_map", None) or ())
    named = not config.architectures or any("ForImageClassification" in name for name in config.architectures)
    # Whatever the config calls the model, a user who loads it as a classifier gets the head that the weights hold.
    headed = named or new_head or request.any_head or any("classifier." in key for key in state)
    if config.num_labels and (
        own_code or (headed and type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING)
    ):
        network, missing = filled(transformers.AutoModelForImageClassification)
        if not missing or (all(map(_is_head, missing)) and (new_head or request.any_head)):
            return network, config.num_labels
        if not all(map(_is_head, missing)):
            raise UntrojanError(f"{folder} lacks the weight {min(missing)}; give a trained classifier.")
    if type(config) in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise refuse_kind(folder, _KINDS["Detection"])
    network, missing = filled(transformers.AutoModel)
    if lacking := [key for key in missing if not key.startswith("pooler.")]:
        raise UntrojanError(f"{folder} lacks the weight {min(lacking)}; give a trained model.")
    if missing:
        network.pooler = None
    return ClassToken(network) if missing else network, 0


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
    if config.get("problem_type") == "regression":
        raise refuse_kind(folder, "a regression model")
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
        labels=None if len(labels) < 2 or labels[0] == "LABEL_0" else labels,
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
            replace(_stated(network.config, folder, request), labels=base.stated.labels, task=base.stated.task)
            if processors
            else base.stated
        )
        sha256, digests = hashed([base_weights, path], [folder / ADAPTER_CONFIG, *processors])
        origin = replace(base.origin, sha256=sha256, files={**base.origin.files, **digests}, weight_set=path.name)
        origin = replace(origin, save=partial(_save, processors)) if processors else origin
        sets.append(Loaded(network, origin, stated, (f"The adapter in {path.name} was merged into the weights.",)))
    return sets
