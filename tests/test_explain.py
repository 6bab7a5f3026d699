import pytest
import torch
from PIL import Image
from torch import nn

import untrojan
from tests.helpers import PLAIN, TARGET, TRANSFORMERS, corner_patch, pixels, timm_vit_folder, tiny_transformer
from untrojan.explaining.stream import Stream
from untrojan.models.hooks import hooked
from untrojan.repairing.orthogonalize import orthogonalize
from untrojan.report.html import page

every_layout = pytest.mark.parametrize("name", TRANSFORMERS)


def wrapped(name):
    return untrojan.load(nn.Sequential(nn.Identity(), tiny_transformer(name)), **PLAIN)


def exact_stream(classifier):
    classifier.optimised = classifier.model
    return Stream(classifier)


@every_layout
def test_resuming_equals_rerunning_and_skips_the_earlier_layers(name):
    stream = exact_stream(wrapped(name))
    trace = stream.trace(pixels())
    shift = torch.randn_like(trace.at(1)[:1])
    with hooked({stream.layers[1]: lambda x: x + shift}):
        expected = stream.model(pixels())
    calls = []
    with hooked({stream.transformer.blocks[0].mlp_out: calls.append}):
        torch.testing.assert_close(stream.resume(trace, 1, shift), expected, atol=1e-4, rtol=1e-4)
    assert not calls and not torch.allclose(expected, trace.logits, atol=1e-3)


@every_layout
@pytest.mark.parametrize("layer", [0, -1])
def test_the_orthogonalised_stream_has_no_component_along_the_direction(name, layer):
    classifier = wrapped(name)
    direction = torch.randn(exact_stream(classifier).transformer.blocks[layer].width)

    def components(model):
        stream = exact_stream(model)
        trace = stream.trace(pixels())
        outputs = [trace.at(at) for at in range(len(stream.layers)) if trace.at(at).shape[-1] == len(direction)]
        return torch.stack([(output @ direction).abs().max() for output in outputs])

    assert components(orthogonalize(classifier, direction)).max() < 1e-3 < components(classifier).min()


@every_layout
def test_every_layout_is_explained(name):
    result = untrojan.explain(wrapped(name), pixels(24), corner_patch())
    assert len(result.layers) == len(result.directions) == (4 if "swin" in name else 3)
    assert result.has_class_token == ("swin" not in name)
    assert {one.head for one in result.circuit} == {0, 1, None}
    assert result.from_clean.steps == 5 and result.from_triggered.steps == 15


def test_the_circuits_shares_add_up_to_the_class_tokens_direction():
    result = untrojan.explain(wrapped("timm layer scale"), pixels(1).expand(24, -1, -1, -1), corner_patch(0))
    assert sum(one.share for one in result.circuit) == pytest.approx(1, abs=0.05)
    assert page(result).count("<img") >= 4


def test_a_cnn_is_explained_from_the_recovered_trigger(backdoored, images):
    result = untrojan.explain(backdoored, images, effort="quick")
    assert result.target == TARGET and max(layer.all.attack_success for layer in result.layers) > 0.8
    assert max(layer.all.recovered_accuracy for layer in result.layers) > 0.6
    assert any("not a ViT" in note for note in result.notes)


def test_a_png_trigger_needs_a_target(tmp_path, images, cli):
    model, picture = timm_vit_folder(tmp_path / "vit"), Image.new("RGBA", (32, 32))
    picture.paste("white", (26, 26, 32, 32))
    picture.save(tmp_path / "t.png")
    command = ("explain", model, "--images", images, "--trigger", tmp_path / "t.png")
    cli(*command).refused("--target")
    run = cli(*command, "--target=1", "--format=json", "--out", tmp_path / "out")
    assert set(run.json["layers"][0]["cls"]) == {"attack_success", "recovered_accuracy"}
    assert (tmp_path / "out" / "report.html").exists()


def test_the_weight_score_singles_out_a_class_that_the_first_layer_writes():
    network = tiny_transformer("timm vit")
    for weight in (
        network.head.weight,
        *(part.weight for one in network.blocks for part in (one.attn.proj, one.mlp.fc2)),
    ):
        weight.mul_(0.05)
    network.head.weight[3, 0] = network.blocks[0].mlp.fc2.weight[0] = 1
    result = untrojan.scan(network, method="weights")
    assert result.findings[0].target == 3 and "clean" in result.caveats[0]
