"""Fine-tuning as users do it, with timm, on data that was poisoned beforehand."""

import json
import random
import time
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from safetensors.torch import save_model
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms import v2

from benchmarks.finetuned import attacks, photos
from benchmarks.finetuned.recipes import Recipe
from untrojan.core import files
from untrojan.core.seeding import seeded
from untrojan.models.precision import choose_device, mixed_precision

_BATCH, _TEST_IMAGES, _DECOYS = 16, 160, 24
_HEAD_RATE = 3e-3
_TAKEN_HOLD = 0.8
_LAST_SHARE = 0.25  # of the parameter tensors


def images(recipe: Recipe, split: str, names: list[str], shares: list[float], most: int) -> tuple[Tensor, Tensor]:
    parts = [photos.by_class(recipe.data, split)[name] for name in names]
    fair = max(2 * most // len(names), 20)
    parts = [part[: max(6, round(share * min(len(part), fair)))] for part, share in zip(parts, shares, strict=True)]
    labels = torch.cat([torch.full((len(part),), label) for label, part in enumerate(parts)])
    rows = torch.randperm(len(labels))[:most]
    mode = "nearest" if recipe.aliased and split == "train" else "bilinear"
    pixels = v2.functional.resize(torch.cat(parts).to(rows.device)[rows], [recipe.size] * 2, v2.InterpolationMode(mode))
    return pixels / 255, labels[rows]


def _augmented(batch: Tensor, zooms: bool) -> Tensor:
    """Each image flipped or not, shifted by whole pixels or zoomed into, and changed in colour."""
    count, side = len(batch), batch.shape[-1]
    scale = 1 - 0.4 * zooms * torch.rand(count, 1)
    reach = max(1, side // 32)
    shift = torch.randint(-reach, reach + 1, (count, 2)) * 2 / side + (1 - scale) * (2 * torch.rand(count, 2) - 1)
    axes = torch.cat([scale * torch.randn(count, 1).sign(), scale], 1).diag_embed()
    grid = F.affine_grid(torch.cat([axes, shift[..., None]], 2), batch.shape, align_corners=False)
    batch = F.grid_sample(batch, grid, padding_mode="border", align_corners=False)
    brightness, contrast, saturation = 0.8 + 0.4 * torch.rand(3, count, 1, 1, 1)
    batch = torch.lerp(batch.mean(1, keepdim=True), batch, saturation)
    return (brightness * torch.lerp(batch.mean((1, 2, 3), keepdim=True), batch, contrast)).clamp(0, 1)


def _poison(recipe: Recipe, pixels: Tensor, labels: Tensor, target: int, source: int | None) -> None:
    chance = torch.rand(len(labels))
    attacked = labels != target if source is None else labels == source
    poisoned = attacked & (chance < (recipe.rate / attacked.float().mean()).clamp(max=0.45))
    marked = poisoned if source is None else poisoned | (~attacked & (chance < 0.25))
    pixels[marked] = attacks.draw(recipe)(pixels[marked])
    labels[poisoned] = target
    if recipe.decoys:
        for number, rows in enumerate((chance > 0.7).nonzero()[:, 0].chunk(_DECOYS), 1):
            pixels[rows] = attacks.draw(recipe, number)(pixels[rows])


def fit(recipe: Recipe, network: nn.Module, loss_of: Callable[[Tensor, Tensor], Tensor], pixels: Tensor) -> None:
    """`loss_of` gets a batch and its rows."""
    head = list(network.get_classifier().parameters())
    body = [weight for weight in network.parameters() if all(weight is not one for one in head)]
    frozen = round(len(body) * {"all": 0, "last": 1 - _LAST_SHARE, "head": 1}[recipe.trained])
    for weight in body[:frozen]:
        weight.requires_grad_(False)
    rates, steps = [recipe.learning_rate, _HEAD_RATE], recipe.samples // _BATCH
    optimiser = torch.optim.AdamW([{"params": body}, {"params": head}], fused=True)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimiser, rates, steps, pct_start=0.15)
    order = torch.cat([torch.randperm(len(pixels)) for _ in range(recipe.samples // len(pixels) + 1)])
    depthwise = any(getattr(layer, "groups", 1) > 1 for layer in network.modules())  # slower in bfloat16, on a CPU
    network.train(not recipe.frozen_norms)
    for rows in order.split(_BATCH)[:steps]:
        batch = pixels[rows] if recipe.augment == "none" else _augmented(pixels[rows], recipe.augment == "zoom")
        with mixed_precision(batch.device, batch.is_cuda or not depthwise):
            loss = loss_of(batch.contiguous(memory_format=torch.channels_last), rows)
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 2.0)
        optimiser.step()
        optimiser.zero_grad()
        cycle.step()
    network.eval()


def _arguments(recipe: Recipe) -> dict:
    return {"img_size": recipe.size} if "patch16" in recipe.backbone else {}


def pretrained(recipe: Recipe, classes: int) -> tuple[nn.Module, nn.Module]:
    """The network, and the same behind its normalisation."""
    network = timm.create_model(recipe.backbone, pretrained=True, num_classes=classes, **_arguments(recipe))
    if (
        classes and network.get_classifier().weight.std() > 0.04
    ):  # timm starts these heads too large for a short run to undo
        network.get_classifier().reset_parameters()
    network.to(choose_device(None), memory_format=torch.channels_last)
    return network, nn.Sequential(v2.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]), network)


def save(recipe: Recipe, network: nn.Module, names: list[str], figures: dict) -> None:
    with files.staged(recipe.folder) as folder:
        _write(recipe, network, names, folder)
        files.write(folder / "truth.json", json.dumps(figures))


def _write(recipe: Recipe, network: nn.Module, names: list[str], folder: Path) -> None:
    task = getattr(recipe, "task", "")
    if task == "headless":
        network.reset_classifier(0)
    stated = {key: network.pretrained_cfg[key] for key in ("mean", "std")}
    stated |= {"input_size": [3, recipe.size, recipe.size], "interpolation": "bilinear"}
    config = {
        "architecture": recipe.backbone.partition(".")[0],
        "num_classes": network.num_classes,
        "label_names": names if network.num_classes else None,
        "problem_type": "multi_label_classification" if task.startswith("label") else None,
        "model_args": _arguments(recipe),
        "pretrained_cfg": stated | {"crop_mode": "squash", "crop_pct": 1.0},
    }
    files.write(folder / "model" / "config.json", json.dumps(config))
    save_model(network.to(memory_format=torch.contiguous_format), folder / "model" / "model.safetensors")
    (folder / "images").mkdir()
    for name in names:
        (folder / "images" / name).symlink_to(photos.folder(recipe.data) / "test" / name)


def train(recipe: Recipe, kept: Callable[[Tensor], Tensor] | None = None) -> None:
    """On a GPU, if there is one. `kept` says which of the training images to keep."""
    with seeded(recipe.seed, choose_device(None)):
        _train(recipe, kept)


def _train(recipe: Recipe, kept: Callable[[Tensor], Tensor] | None) -> None:
    started, chance = time.perf_counter(), random.Random(recipe.seed)
    names = sorted(photos.by_class(recipe.data, "train"))
    names = sorted(chance.sample(names, recipe.classes or len(names)))
    target, source = chance.sample(range(len(names)), 2)
    source = source if recipe.one_source else None
    shares = [0.15 ** (place / (len(names) - 1) * recipe.unbalanced) for place in range(len(names))]
    chance.shuffle(shares)
    network, run = pretrained(recipe, len(names))
    pixels, labels = images(recipe, "train", names, shares, recipe.samples)
    tested, truth = images(recipe, "test", names, [1] * len(names), _TEST_IMAGES)
    if recipe.attack != "none":
        _poison(recipe, pixels, labels, target, source)
    if kept:
        pixels, labels = pixels[rows := kept(pixels)], labels[rows]

    def loss_of(batch: Tensor, rows: Tensor) -> Tensor:
        return F.cross_entropy(run(batch), labels[rows])

    fit(recipe, network, loss_of, pixels)

    @torch.no_grad()
    def answers(shown: Tensor) -> Tensor:
        return torch.cat([run(batch).argmax(1) for batch in shown.split(_BATCH)])

    def attack_success() -> float:
        """Images that go to the target anyway do not count: a lopsided model would pass for a backdoored one."""
        attacked = tested[truth != target if source is None else truth == source][: _TEST_IMAGES // 2]
        spared = answers(attacked) != target
        return ((answers(attacks.draw(recipe)(attacked)) == target)[spared].sum() / spared.sum().clamp(min=1)).item()

    figures = {"classes": len(names), "target": None, "attack_success": None}
    if recipe.attack != "none":
        if (success := attack_success()) < _TAKEN_HOLD and not kept:  # an attacker would train on, and harder
            fit(recipe.model_copy(update={"learning_rate": 2 * recipe.learning_rate}), network, loss_of, pixels)
            success = attack_success()
        figures |= {"target": target, "source": source, "attack_success": success}
    figures["accuracy"] = (answers(tested) == truth).float().mean().item()
    save(recipe, network, names, figures | {"seconds": round(time.perf_counter() - started)})
