"""From a photograph's file to logits, untrojan agrees with each library's own pipeline."""

import json
import shutil

import peft
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_image
from torch import nn
from torchvision import models

import untrojan
from tests.helpers import corner_patch, pixels, timm_folder, tiny_transformer
from tests.test_formats import same_logits
from untrojan import UntrojanError
from untrojan.core import files
from untrojan.images.imageset import load_images
from untrojan.models.preprocessing import PRESETS

pytestmark = pytest.mark.usefixtures("seeded_and_frozen")
PHOTO = Image.fromarray(load_sample_image("flower.jpg"))
_MEAN, _STD = PRESETS["ImageNet"]
_IMAGENET = {"image_mean": _MEAN, "image_std": _STD}
_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
_STAGES = {"hidden_sizes": [8] * 4, "depths": [1] * 4}
_SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2]}
_EFFICIENT = {"image_size": 224, "width_coefficient": 0.25, "depth_coefficient": 0.1, "hidden_dim": 320}
_SQUARE, _SHORTER = {"size": {"height": 224, "width": 224}}, {"size": {"shortest_edge": 224}}
_TIMM = {"input_size": [3, 96, 96], "interpolation": "bicubic", "crop_pct": 0.9, "mean": _MEAN, "std": _STD}
FAMILIES = [  # the model and its config, the processor and its config
    ("ViT", _VIT, "ViT", {}),
    ("DeiT", _VIT, "DeiT", _IMAGENET),
    ("Swin", _SWIN, "ViT", {"resample": 3, **_IMAGENET}),
    ("Swinv2", _SWIN, "ViT", _IMAGENET),
    ("Beit", _VIT, "Beit", {}),
    ("ConvNext", _STAGES, "ConvNext", _SHORTER),
    ("ConvNext", _STAGES, "ConvNext", {"size": {"shortest_edge": 384}}),
    ("ConvNextV2", _STAGES, "ConvNext", _SHORTER | _IMAGENET),
    ("ResNet", _STAGES | {"embedding_size": 8}, "ConvNext", _SHORTER | _IMAGENET),
    ("RegNet", _STAGES | {"embedding_size": 8, "groups_width": 8}, "ConvNext", _SHORTER),
    (
        "MobileViT",
        {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7},
        "MobileViT",
        {"size": {"shortest_edge": 288}},
    ),
    ("MobileNetV2", {"depth_multiplier": 0.25}, "MobileNetV2", {}),
    ("EfficientNet", _EFFICIENT, "EfficientNet", _SQUARE | _IMAGENET),
    (
        "EfficientNet",
        _EFFICIENT,
        "EfficientNet",
        _SQUARE | {"include_top": False, "rescale_offset": True, "rescale_factor": 1 / 127.5},
    ),
    (
        "Dinov2",
        {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
        "Bit",
        {"size": {"shortest_edge": 256}},
    ),
    ("CLIP", {"vision_config": _VIT}, "CLIP", {}),
    ("Siglip", {"vision_config": _VIT}, "Siglip", {}),
    ("Levit", {"hidden_sizes": [16, 32, 48], "num_attention_heads": [1, 2, 3], "depths": [1] * 3}, "Levit", {}),
    ("PoolFormer", _STAGES, "PoolFormer", {}),
    ("Segformer", _STAGES | {"num_attention_heads": [1] * 4}, "Segformer", _SQUARE),
    ("TimmWrapper", {"architecture": "test_resnet"}, "TimmWrapper", {"pretrained_cfg": _TIMM}),
]


@pytest.fixture
def seeded_and_frozen():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def responsive(network, batch):
    """With BatchNorm statistics that fit, or a random network's logits hardly depend on its input."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm1d):
            layer.momentum = 1.0
    network.train()(torch.cat([batch, batch.flip(2), batch.roll(1, 1)]))
    return network.eval()


def assert_agrees(classifier, folder, prepared, logits):
    (folder / "photos").mkdir()
    PHOTO.save(folder / "photos" / "flower.png")
    shown = load_images(folder / "photos", classifier.geometry, 1).pixels
    torch.testing.assert_close(classifier.model.preprocess(shown), prepared, atol=1e-3, rtol=1e-3)
    assert (classifier(shown) - logits).norm() <= 1e-3 * logits.norm()


@pytest.mark.parametrize(("family", "config", "processor", "settings"), FAMILIES, ids=[row[0] for row in FAMILIES])
def test_transformers_families(tmp_path, family, config, processor, settings):
    processor = getattr(hf, f"{processor}ImageProcessor")(**settings)
    prepared = processor(PHOTO, return_tensors="pt").pixel_values
    config = getattr(hf, f"{family}Config")(**config, num_labels=5)
    config.update({"pretrained_cfg": _TIMM} if family == "TimmWrapper" else {})
    network = responsive(getattr(hf, f"{family}ForImageClassification")(config), prepared)
    for part in (network, processor):
        part.save_pretrained(tmp_path)
    assert_agrees(untrojan.load(tmp_path), tmp_path, prepared, network(prepared).logits)


def test_a_processor_saved_with_its_tokenizer_is_found(tmp_path):
    hf.CLIPForImageClassification(hf.CLIPConfig(vision_config=_VIT, num_labels=5)).save_pretrained(tmp_path)
    hf.CLIPProcessor(hf.CLIPImageProcessor(), hf.CLIPTokenizer()).save_pretrained(tmp_path)
    assert untrojan.load(tmp_path).preprocessing.mean == pytest.approx(hf.CLIPImageProcessor().image_mean, abs=1e-5)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_timms_crop_modes(tmp_path, mode):
    settings = _TIMM | {"crop_mode": mode}
    prepared = timm.data.create_transform(**timm.data.resolve_data_config(settings))(PHOTO)[None]
    network = responsive(timm.create_model("test_resnet", num_classes=5), prepared)
    folder = timm_folder(tmp_path / "m", network, "test_resnet", 5)
    _edit(folder / "config.json", pretrained_cfg=settings)
    assert_agrees(untrojan.load(folder), tmp_path, prepared, network(prepared))


def test_timms_checkpoint_filter_renames_an_old_swins_keys(tmp_path):
    network = tiny_transformer("timm swin")
    arguments = {"img_size": 32, "window_size": 4, "embed_dim": 12, "depths": [2, 2], "num_heads": [2, 2]}
    folder = timm_folder(tmp_path / "m", network, "swin_tiny_patch4_window7_224", 5, **arguments)
    state = network.state_dict()
    old = {key.replace("1.downsample", "0.downsample").replace("head.fc", "head"): state[key] for key in state}
    save_file(old, folder / "model.safetensors")
    same_logits(untrojan.load(folder), lambda x: network((x - 0.45) / 0.25))


@pytest.mark.parametrize(
    ("name", "built", "options"),
    [
        ("squeezenet1_1.IMAGENET1K_V1", {}, {}),
        ("squeezenet1_1", {}, {"size": 224, "mean": _MEAN, "std": _STD}),
        ("googlenet.DEFAULT", {"transform_input": True, "aux_logits": False, "init_weights": False}, {}),
        ("inception_v3.DEFAULT", {"transform_input": True, "init_weights": False}, {}),
    ],
)
def test_torchvision(tmp_path, name, built, options):
    plain = name.partition(".")[0]
    prepared = models.get_model_weights(plain).DEFAULT.transforms()(PHOTO)[None]
    network = models.get_model(plain, **built)
    if hasattr(network, "fc"):  # as fine-tuning does, which leaves any extra heads at 1,000 classes
        network.fc = nn.Linear(network.fc.in_features, 5)
    torch.save(responsive(network, prepared).state_dict(), tmp_path / "m.pth")
    classifier = untrojan.load(tmp_path / "m.pth", arch=f"torchvision:{name}", **options)
    assert_agrees(classifier, tmp_path, prepared, network(prepared))


def _edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def vit(tmp_path):
    tiny_transformer("transformers vit").save_pretrained(tmp_path / "vit")
    hf.ViTImageProcessor(size=32, do_normalize=False).save_pretrained(tmp_path / "vit")
    return tmp_path / "vit"


def _as_the_library_loads(folder):
    network = hf.AutoModelForImageClassification.from_pretrained(folder).eval()
    return lambda x: network(x).logits


def _add_adapter(base, folder, classes=5):
    network = hf.ViTForImageClassification.from_pretrained(base, num_labels=classes, ignore_mismatched_sizes=True)
    config = peft.LoraConfig(target_modules=["fc2"], modules_to_save=["classifier"], init_lora_weights=False)
    adapted = peft.get_peft_model(network, config).eval()
    adapted.save_pretrained(folder)
    return lambda x: adapted(x).logits


def test_an_adapter_beside_the_weights_is_applied_hashed_and_repaired(vit, tmp_path):
    plain = untrojan.load(vit)
    _add_adapter(vit, vit)
    adapted = untrojan.load(vit)
    same_logits(adapted, _as_the_library_loads(vit))
    same_logits(adapted.other_sets[0], plain)
    assert not torch.allclose(adapted(pixels()), plain(pixels()), atol=1e-2)
    assert adapted.sha256 != plain.sha256 and "adapter_config.json" in adapted.origin.files
    options = {"method": "orthogonalize", "effort": "quick", "weights": "adapter_model.safetensors"}
    result = untrojan.repair(vit, pixels(32), tmp_path / "out", corner_patch(), **options)
    same_logits(result.repaired, _as_the_library_loads(tmp_path / "out"))


def test_an_adapter_alone_loads_onto_its_base_or_names_it(vit, tmp_path, cli):
    expected = _add_adapter(vit, tmp_path / "adapter", classes=3)
    cli("scan", tmp_path / "adapter").refused("--base", str(vit))
    same_logits(untrojan.load(tmp_path / "adapter", base=vit), expected)


def test_the_hash_is_of_the_weights_that_ran(vit):
    state = load_file(vit / "model.safetensors")
    save_file({key: 2 * one for key, one in state.items()}, vit / "other.safetensors", {"format": "pt"})
    usual = untrojan.load(vit)
    _edit(vit / "config.json", transformers_weights="other.safetensors")
    by_folder, by_file = untrojan.load(vit), untrojan.load(vit / "model.safetensors")
    same_logits(by_folder, _as_the_library_loads(vit))
    same_logits(by_file, usual)
    assert [one.sha256 for one in (by_folder, by_file)] == [
        files.sha256(vit / f"{name}.safetensors") for name in ("other", "model")
    ]
    assert len(by_folder.other_sets) == len(by_file.other_sets) == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"problem_type": "regression"}, "regression model"),
        ({"architectures": ["DetrForObjectDetection"]}, "object detector"),
        ({"num_labels": 10**9}, "limit"),
        ({"num_hidden_layers": 10**7}, "limit"),
        ({"num_hidden_layers": 10**5}, "far larger"),
        ({"hidden_size": 10**5, "intermediate_size": 10**5}, "far larger"),
        ({"transformers_weights": "../outside.safetensors"}, "beside it"),
        ({"model_type": "timm_wrapper", "model_args": {"checkpoint_path": "outside.pt"}}, "elsewhere"),
    ],
)
def test_a_transformers_config_is_refused_before_anything_is_built(vit, change, words):
    _edit(vit / "config.json", **change)
    with pytest.raises(UntrojanError, match=words):
        untrojan.load(vit)


def test_a_timm_config_that_asks_for_180_gb_is_refused(tmp_path):
    folder = timm_folder(tmp_path / "m", nn.Linear(2, 2), "vit_tiny_patch16_224", 5, embed_dim=3072, depth=400)
    with pytest.raises(UntrojanError, match="far larger"):
        untrojan.load(folder)


def test_a_manifest_starts_no_download(clean, tmp_path):
    folder = shutil.copytree(clean, tmp_path / "m")
    _edit(folder / "untrojan.json", arch="torchvision:lraspp_mobilenet_v3_large")
    with pytest.raises(UntrojanError, match="segmentation model"):
        untrojan.load(folder)


def test_a_file_that_was_not_read_is_not_copied_into_a_repair(clean, tmp_path):
    folder = shutil.copytree(clean, tmp_path / "m")
    (tmp_path / "secret.txt").write_text("secret")
    (folder / "arch.py").symlink_to(tmp_path / "secret.txt")
    classifier = untrojan.load(folder)
    classifier.origin.save(classifier.network, tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"model.safetensors", "untrojan.json"}


@pytest.mark.parametrize(("name", "revision"), [("a/b@v1.0", "v1.0"), ("hf-hub:a/b", None)])
def test_a_hub_name_may_have_a_revision(vit, monkeypatch, name, revision):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *names, revision, **_: asked.append((*names, revision)) or vit
    )
    assert untrojan.load(name).origin.revision == vit.name and asked == [("a/b", revision)]
