"""Building an empty network from an --arch SPEC."""

import importlib.util
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from untrojan.core.errors import UntrojanError, explained
from untrojan.core.options import option
from untrojan.formats.loaded import refuse_kind
from untrojan.models.small_nets import preact_resnet18, residual_net, two_conv_net

SMALL_NETS = {"cnn": two_conv_net, "resnet": residual_net, "preactresnet18": preact_resnet18}
USERS_MODULES: set[str] = set()  # --arch files and their neighbours, which other machines cannot import
_MODULE = "untrojan_arch"
WITH_TRAINING_HEADS = ("googlenet", "inception_v3")  # in torchvision
_FORMS = "use timm:NAME, torchvision:NAME, FILE.py:FACTORY, cnn or resnet"


def code_file(arch: str) -> Path | None:
    """The Python file that this architecture runs, if it is one of those."""
    file = arch.rpartition(":")[0]
    return Path(file) if file.endswith(".py") else None


def build(arch: str, shape: tuple[int, int, int] | None, classes: int | None, pretrained: bool = False) -> nn.Module:
    """`shape` is the network's (channels, height, width); what is None is left to the architecture."""
    library, _, name = arch.rpartition(":")
    with explained(f"The architecture {arch} cannot be built", f"check {option('arch')} and {option('size')}"):
        if file := code_file(arch):
            return _from_file(file, name)
        if library == "timm":
            return _from_timm(name, shape, classes, pretrained)
        if library == "torchvision":
            return _from_torchvision(name, shape, classes, pretrained)
        if arch in SMALL_NETS:
            return SMALL_NETS[arch](*(shape or (3, 32, 32)), classes or 10)
    raise UntrojanError(f"{arch} is not an architecture; {_FORMS}.")


def without_head(network: nn.Module) -> nn.Module:
    """The same network, which now gives the features that its last dense layer read."""
    if hasattr(network, "reset_classifier"):
        network.reset_classifier(0)  # type: ignore[operator]
    elif dense := [name for name, layer in network.named_modules() if name and isinstance(layer, nn.Linear)]:
        network.set_submodule(dense[-1], nn.Identity())
    return network


def code_files(arch: str) -> list[Path]:
    """The Python files that building this architecture has run: its own, then the neighbours that it imported."""
    if not (file := code_file(arch)):
        return []
    homes = {Path(sys.modules[name].__file__ or "") for name in USERS_MODULES} - {file.resolve()}
    return [file, *sorted(home for home in homes if home.is_file())]


def _from_file(file: Path, factory: str) -> nn.Module:
    if not file.is_file():
        raise UntrojanError(f"{file} does not exist; check the path in {option('arch')}.")
    while USERS_MODULES:  # an earlier model's neighbours may have the same names, or have changed since
        sys.modules.pop(USERS_MODULES.pop(), None)
    known, folder = set(sys.modules), file.resolve().parent
    spec = importlib.util.spec_from_file_location(_MODULE, file.resolve())
    assert spec and spec.loader
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(folder))  # for the file's own neighbours
    try:
        spec.loader.exec_module(module)
        network = getattr(module, factory)()
    finally:
        sys.path.remove(str(folder))
        USERS_MODULES.update(name for name in sys.modules.keys() - known if _lies_in(folder, name))
    if not isinstance(network, nn.Module):
        raise UntrojanError(f"{factory}() in {file} returns no nn.Module; name a class or function that does.")
    return network


def _lies_in(folder: Path, module: str) -> bool:
    """Whether this module was found because `folder` was on the path."""
    top, loaded = folder / module.partition(".")[0], vars(sys.modules[module])
    homes = map(Path, [loaded["__file__"]] if loaded.get("__file__") else loaded.get("__path__", ()))
    return module == _MODULE or any(home == top.with_suffix(".py") or home.is_relative_to(top) for home in homes)


def _from_timm(name: str, shape: tuple[int, int, int] | None, classes: int | None, pretrained: bool) -> nn.Module:
    import timm

    if not timm.is_model(name):
        raise UntrojanError(f"timm has no model called {name}; see timm.list_models().")
    options = {"pretrained": pretrained, "num_classes": classes}
    if shape:
        options["in_chans"] = shape[0]
        with suppress(TypeError):  # only architectures tied to a resolution take one
            return timm.create_model(name, img_size=shape[1:], **options)
    return timm.create_model(name, **options)


def _from_torchvision(
    name: str, shape: tuple[int, int, int] | None, classes: int | None, pretrained: bool
) -> nn.Module:
    from torchvision import models

    name, _, tag = name.partition(".")
    if name in models.list_models() and name not in models.list_models(models):
        kind = models.get_model_builder(name).__module__.split(".")[2].replace("_", " ")
        raise refuse_kind(f"torchvision's {name}", f"a {kind} model")
    options: dict[str, Any] = {"num_classes": classes} if classes else {}
    if name in WITH_TRAINING_HEADS:
        options |= {"aux_logits": False, "init_weights": False}
    if shape and name.startswith("vit_"):
        options["image_size"] = shape[1]
    network = models.get_model(name, **options)
    if pretrained:
        weights = models.get_model_weights(name)[tag or "DEFAULT"].get_state_dict(check_hash=True)
        if "image_size" in options:
            weights = models.vision_transformer.interpolate_embeddings(network.image_size, network.patch_size, weights)
        own = network.state_dict()
        fitting = {key: value for key, value in weights.items() if key in own and own[key].shape == value.shape}
        network.load_state_dict(fitting, strict=False)
    return network
