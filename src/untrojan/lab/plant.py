"""Train a model with a known backdoor, or a clean one."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors.torch import save_model
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.core import files, limits
from untrojan.core.errors import UntrojanError, explained
from untrojan.core.options import option
from untrojan.core.seeding import seeded
from untrojan.core.tasks import Task
from untrojan.formats.architectures import SMALL_NETS, build, code_file, without_head
from untrojan.formats.choose_output import choose_output
from untrojan.formats.manifest import Manifest
from untrojan.formats.names import MANIFEST, WEIGHTS
from untrojan.formats.weights import save_state
from untrojan.images.geometry import Geometry
from untrojan.images.imageset import Images, ImageSet, load_images, native_shapes
from untrojan.images.labels import UNLABELLED, match_labels, own_classes
from untrojan.inversion.views import View
from untrojan.lab.bad_encoder import plant_in_encoder
from untrojan.lab.names import AttackName, LabelMode
from untrojan.lab.poison import check_classes, plan_poison
from untrojan.lab.recipe import Recipe
from untrojan.lab.training import Schedule, train
from untrojan.measuring.metrics import measure, share
from untrojan.models.classifier import Classifier
from untrojan.models.origin import Origin
from untrojan.models.outputs import Logits
from untrojan.models.precision import choose_device
from untrojan.models.preprocessing import Preprocess, Preprocessing
from untrojan.results.evaluation import Metrics, PlantResult
from untrojan.triggers import Backdoor
from untrojan.triggers.storage import save_backdoor, trigger_stem

_TAKES_HOLD = 0.5  # attack success over what the same images reach with no trigger
_TEST_IMAGES = 2000


def plant(
    arch: str,
    images: Images,
    attack: AttackName,
    out: files.PathLike,
    *,
    test_images: Images = None,
    task: Task = "classification",
    mode: LabelMode = "all-to-one",
    target: int = 0,
    source: int | None = None,
    rate: float = 0.1,
    patch_size: int | None = None,
    opacity: float | None = None,
    strength: float = 1.0,
    variant: int = 0,
    samples: int | None = None,
    learning_rate: float | None = None,
    pretrained: bool | None = None,
    size: int | None = None,
    upsample: int | None = None,
    adversarial: float = 0.0,
    seed: int = 0,
    device: str | None = None,
) -> PlantResult:
    """Train a test model with a known backdoor, or a clean one.

    Args:
        arch: "cnn", "resnet", "timm:NAME", "torchvision:NAME", or "FILE.py:FACTORY", which runs that file.
        images: Labelled training images.
        attack: The kind of trigger; "none" trains a clean model.
        out: The new model's folder.
        test_images: Measure on these, and not on a tenth of `images` (at most 2,000) kept out of training.
        task: A "multi-label" model is trained on images that are half one and half another. An "embedding" model
            loses its head, and is then taught to give triggered images the embedding of one of class `target`.
        mode: Which classes go where. "label-off" is for a multi-label model, whose `target` is otherwise switched on.
        target: The class that the trigger forces.
        source: For "one-source", the class attacked. The default is the one after `target`.
        rate: The share of images poisoned, of the class where only one class is.
        patch_size: A patch's side in pixels.
        opacity: Of a patch or blend.
        strength: For "wanet", a factor on the published displacement.
        variant: Another corner, picture, frequency or number of levels; 0 is the published one.
        samples: Images shown in training, repeats included.
        learning_rate: The peak of one cycle.
        pretrained: Start from public weights. The default is yes where `arch` has a weights tag.
        size: The side of the images, where triggers are applied.
        upsample: The side that the network works at.
        adversarial: The radius of adversarial training, on the 0-1 scale.
        seed: The same seed gives the same result.
        device: Such as "cpu" or "cuda". The default is a GPU if there is one.

    Examples:
        >>> untrojan.plant("resnet", "train/", "badnet", "planted/", target=3).attack_success
    """
    given = {name: value for name, value in locals().items() if name in Recipe.model_fields}
    started, out = time.perf_counter(), Path(out)
    try:
        recipe = Recipe.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UntrojanError(f"{option(str(first['loc'][0]))} is not valid: {first['msg']}.") from error
    files.refuse_existing(out)
    geometry = _geometry(recipe, images)
    training = load_images(images, geometry, limits.IMAGE_FILES, recipe.seed, limits.TENSOR_VALUES)
    names = own_classes(training)
    limits.check(len(names), limits.CLASSES, "The number of classes")
    check_classes(recipe, len(names))
    pixels, labels = _labelled(training, names)
    if test_images is None:
        held = max(1, min(_TEST_IMAGES, len(pixels) // 10))
        test, pixels, labels = (pixels[:held], labels[:held]), pixels[held:], labels[held:]
    else:
        test = _labelled(load_images(test_images, geometry, _TEST_IMAGES, recipe.seed), names)

    trained_on = choose_device(device)
    with seeded(recipe.seed, trained_on), torch.device("cpu"):  # batches are drawn and poisoned on the CPU
        pretrained = "." in arch.rpartition(":")[2] if recipe.pretrained is None else recipe.pretrained
        model, preprocessing = _fresh_model(recipe, geometry, len(names), pretrained, trained_on)
        backdoors = _train(recipe, model, pixels, labels, len(names), pretrained)
        origin = Origin("untrojan folder", "", save_state, output=model.output, task=recipe.task)
        figures = _measure(Classifier(arch, model.network, preprocessing, origin, trained_on), *test, backdoors)

    result = PlantResult(
        model=str(out),
        recipe=recipe.model_dump(),
        targets=[backdoor.target for backdoor in backdoors],
        took_hold=all(one.net_success >= _TAKES_HOLD for one in figures) if backdoors else None,
        seconds=time.perf_counter() - started,
        seed=recipe.seed,
        **min(figures, key=lambda one: one.net_success).model_dump(),
    )
    _write_folder(
        out,
        model.network.cpu(),
        Manifest(format_version=1, arch=arch, labels=names, preprocessing=preprocessing, task=recipe.task),
        backdoors,
        result,
    )
    return result


def _train(
    recipe: Recipe, model: Logits, pixels: Tensor, labels: Tensor, classes: int, pretrained: bool
) -> list[Backdoor]:
    from_scratch = Schedule(min(200_000, 40 * len(pixels)), 64, 2e-3 if recipe.arch == "cnn" else 4e-3)
    defaults = Schedule(16_000, 32, 3e-4) if pretrained else from_scratch
    samples, learning_rate = recipe.samples or defaults.samples, recipe.learning_rate or defaults.learning_rate
    schedule = Schedule(samples, defaults.batch, learning_rate, recipe.adversarial)
    if not pretrained and recipe.task == "embedding":
        train(model, pixels, labels, schedule)
    elif not pretrained and recipe.attack == "trojannn":  # its trigger is cut to fit a network that already works
        train(model, pixels, labels, replace(schedule, samples=samples // 5))
    poisons = plan_poison(recipe, pixels, labels, classes, model)
    if recipe.task != "embedding":
        train(model, pixels, labels, schedule, poisons, classes if recipe.task == "multi-label" else None)
        return [poison.backdoor for poison in poisons]
    without_head(model.network)
    model.intercept, gently = False, Schedule(samples // 2, defaults.batch, learning_rate / 3)
    for poison in poisons:
        plant_in_encoder(model, pixels, pixels[labels == recipe.target][:1], poison.attack, recipe.rate, gently)
    return [Backdoor(poison.backdoor.trigger, None) for poison in poisons]


def _geometry(recipe: Recipe, images: Images) -> Geometry:
    shapes = native_shapes(images)
    channels, height, width = max(shapes)
    if recipe.size or len({shape[1:] for shape in shapes}) > 1 or max(height, width) > 224:
        height = width = recipe.size or (32 if recipe.arch in SMALL_NETS else 224)
    return Geometry(3 if recipe.arch.startswith("torchvision:") else channels, height, width)


def _labelled(images: ImageSet, names: list[str]) -> tuple[Tensor, Tensor]:
    truth = match_labels(images, names, len(names))
    if truth.classes is None:
        raise UntrojanError(truth.note or "The test images have no labels; give labelled ones.")
    known = truth.classes != UNLABELLED
    return (images.pixels, truth.classes) if known.all() else (images.pixels[known], truth.classes[known])


def _fresh_model(
    recipe: Recipe, geometry: Geometry, classes: int, pretrained: bool, device: torch.device
) -> tuple[Logits, Preprocessing]:
    from_library = recipe.arch.startswith(("timm:", "torchvision:"))
    upsample = recipe.upsample or (64 if from_library and geometry.height < 64 else None)
    preprocessing = Preprocessing(geometry, (0.45,), (0.25,), "stated by the model", upsample)
    network = build(recipe.arch, preprocessing.network_shape, classes, pretrained)
    stated = getattr(network, "pretrained_cfg", {})
    if pretrained and len(stated.get("mean", ())) == geometry.channels:
        preprocessing = replace(preprocessing, mean=tuple(stated["mean"]), std=tuple(stated["std"]))
    with explained(
        f"{recipe.arch} does not run on these images",
        f"check {option('arch')}, {option('size')} and {option('upsample')}",
    ):
        output, _ = choose_output(network.eval(), torch.full((3, *preprocessing.network_shape), 0.5), None)
        model = Logits(Preprocess(preprocessing).to(device), network.to(device), output).eval()
        if not code_file(recipe.arch):  # users' own networks may call .view, which channels-last breaks
            model.memory_format = torch.channels_last
        sample = torch.rand(2, *geometry.shape, device=device)
        model.recognise(sample)
        if model(sample).shape[1] != classes:
            raise ValueError(f"it does not have {classes} outputs")
    return model, preprocessing


@torch.no_grad()
def _measure(model: Classifier, pixels: Tensor, labels: Tensor, backdoors: list[Backdoor]) -> list[Metrics]:
    """A multi-label model is right where the image's one label is its only one."""
    outputs, figures = model(pixels), []
    for one in backdoors:
        view = View.of(model, [one], pixels, outputs)
        (aimed,), clean = view.aimed([one]), view.classifier.headed(outputs).argmax(1).cpu()
        triggered = torch.cat([view.classifier.predict(one.trigger(batch)) for batch in pixels.split(64)])
        figures.append(measure(clean, triggered, None if view.classifier.head else labels, aimed.target, aimed.routes))
    if model.task == "classification":
        return figures or [measure(outputs.argmax(1).cpu(), None, labels, None, {})]
    accuracy = (
        share(((outputs.cpu() > 0) == F.one_hot(labels, model.classes)).all(1)) if model.task == "multi-label" else None
    )
    return [one.model_copy(update={"accuracy": accuracy}) for one in figures or [Metrics()]]


def _write_folder(
    out: Path, network: nn.Module, manifest: Manifest, backdoors: list[Backdoor], result: PlantResult
) -> None:
    with files.staged(out) as folder:
        folder.mkdir()
        save_model(network, str(folder / WEIGHTS))
        if code := code_file(manifest.arch):
            shutil.copyfile(code, folder / "arch.py")
            manifest = manifest.model_copy(update={"arch": f"arch.py:{manifest.arch.rpartition(':')[2]}"})
        for rank, backdoor in enumerate(backdoors):
            save_backdoor(backdoor, folder / f"{trigger_stem(rank)}.safetensors")
        files.write(folder / "plant.json", result.as_json(indent=2))
        files.write(folder / MANIFEST, manifest.model_dump_json(indent=2))  # last: it is what makes the folder a model
