"""Scanning beside the trusted model that another was fine-tuned from."""

import copy
import shutil

import pytest
import timm
import torch
from torch import nn

import untrojan
from tests.helpers import PLAIN, TARGET, network_of, pixels, tiny_transformer


def _with_new_head(network, classes):
    name, head = [(name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Linear)][-1]
    changed = copy.deepcopy(network)
    changed.set_submodule(name, nn.Linear(head.in_features, classes))
    return changed, name


def _shared(result):
    return [one.statistics["carried_to_base"] for one in result.measurements if one.confirmed and one.target == TARGET]


def test_a_base_shares_little_of_a_planted_triggers_gain(backdoored, clean, images, cli):
    run = cli("scan", backdoored, "--images", images, "--base", clean, "--effort=quick", "--format=json")
    assert run.status == 1 and run.json["audit"]["base_sha256"] == untrojan.load(clean).sha256
    trusted, itself = (untrojan.scan(backdoored, images, effort="quick", base=one) for one in (clean, backdoored))
    assert max(_shared(trusted)) < 0.3 < min(_shared(itself))
    assert trusted.findings[0].target == itself.findings[0].target == TARGET


def test_names_the_layers_that_differ_from_a_base_with_another_head(clean, images):
    base, head = _with_new_head(network_of(clean), 37)
    result = untrojan.scan(clean, images, effort="quick", base=base)
    assert (result.verdict, result.changed_layers) == ("none-found", [head])
    name, layer = next((name, layer) for name, layer in base.named_modules() if isinstance(layer, nn.Conv2d))
    layer.weight.data += 0.01
    assert untrojan.scan(clean, images, effort="quick", base=base).changed_layers == [name, head]


def test_the_base_may_have_another_resolution():
    sizes = {"patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2}
    model, base = (timm.create_model("vit_tiny_patch16_224", img_size=side, **sizes) for side in (32, 48))
    classifier = untrojan.load(model, base=base, **PLAIN)
    assert classifier.base(pixels()).shape == (8, 1000)


def test_a_base_of_another_architecture_is_an_error(clean):
    with pytest.raises(untrojan.UntrojanError, match="another architecture"):
        untrojan.load(clean, base=tiny_transformer("timm vit"))


def test_a_base_that_the_card_names_is_suggested_and_not_fetched(clean, tmp_path, monkeypatch):
    monkeypatch.setattr("untrojan.formats.load.download", lambda *_: pytest.fail("It started a download."))
    folder = shutil.copytree(clean, tmp_path / "model")
    (folder / "README.md").write_text("---\nbase_model:\n- timm/resnet18.a1_in1k\n---\n")
    result = untrojan.scan(folder, torch.rand(8, 3, 32, 32))
    assert any("timm/resnet18.a1_in1k" in note for note in result.notes) and result.changed_layers is None
