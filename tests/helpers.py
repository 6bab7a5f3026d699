import json
from pathlib import Path

import timm
import torch
import transformers
from safetensors.torch import save_file
from torchvision import models

import untrojan
from untrojan.triggers import Backdoor, Patch

STORED = Path(__file__).parent / "stored"
TARGET = 4
PLAIN = {"mean": 0.45, "std": 0.25, "size": 32}  # what `plant` uses
PLAIN_OPTIONS = [f"--{key}={value}" for key, value in PLAIN.items()]
_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2}
_HF = {"image_size": 32, "num_labels": 5}
_HF_VIT = _HF | {
    "patch_size": 8,
    "hidden_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
_SWIN = {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 2]}
TRANSFORMERS = {
    "timm vit": lambda: timm.create_model("vit_tiny_patch16_224", num_classes=5, **_VIT),
    "timm layer scale": lambda: timm.create_model("deit3_small_patch16_224", num_classes=5, **_VIT),
    "timm pre-norm": lambda: timm.create_model("vit_base_patch32_clip_224", num_classes=5, **_VIT),
    "timm deit": lambda: timm.create_model("deit_tiny_distilled_patch16_224", num_classes=5, **_VIT),
    "timm swin": lambda: timm.create_model(
        "swin_tiny_patch4_window7_224", num_classes=5, img_size=32, window_size=4, **_SWIN
    ),
    "transformers vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**_HF_VIT)),
    "transformers deit": lambda: transformers.DeiTForImageClassification(transformers.DeiTConfig(**_HF_VIT)),
    "transformers swin": lambda: transformers.SwinForImageClassification(
        transformers.SwinConfig(window_size=4, **_HF, **_SWIN)
    ),
    "torchvision vit": lambda: models.VisionTransformer(32, 8, 3, 2, 24, 48, num_classes=5),
    "torchvision swin": lambda: models.SwinTransformer([4, 4], window_size=[4, 4], num_classes=5, **_SWIN),
}


def tiny_transformer(name):
    """With no parameter left at zero or one, so that forgetting any of them shows."""
    torch.manual_seed(0)
    network = TRANSFORMERS[name]().eval().requires_grad_(False)
    for parameter in network.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    return network


def timm_folder(folder, network, architecture, classes, **arguments):
    folder.mkdir()
    save_file({key: value.contiguous() for key, value in network.state_dict().items()}, folder / "model.safetensors")
    stated = {"input_size": [3, 32, 32], "mean": [0.45] * 3, "std": [0.25] * 3}
    config = {"architecture": architecture, "num_classes": classes, "pretrained_cfg": stated, "model_args": arguments}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def timm_vit_folder(folder):
    return timm_folder(folder, tiny_transformer("timm vit"), "vit_tiny_patch16_224", 5, **_VIT)


def corner_patch(target=1, side=6):
    mask = torch.zeros(1, 1, 32, 32)
    mask[..., -side:, -side:] = 1
    return Backdoor(Patch(torch.ones(1, 3, 32, 32), mask), target)


def network_of(folder):
    return untrojan.load(folder).network


def pixels(count=8, seed=0):
    return torch.rand(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
