"""Size, normalisation, channel order and the output are stated, or chosen by evidence and said, or refused."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import untrojan
from tests.helpers import PLAIN, TARGET, network_of, pixels
from tests.test_formats import export, same_logits
from tests.test_scan import Wrapped
from tests.wired import RAW, Wired, pictures
from untrojan import UntrojanError
from untrojan.lab.shapes import shape_images

SHAPES = shape_images(200, 3)
NORMALISED = {key: PLAIN[key] for key in ("mean", "std")}


def enlarged(side):
    return F.interpolate(SHAPES.pixels, side, mode="bicubic").clamp(0, 1)


@pytest.mark.parametrize("side", [64, 96])
@pytest.mark.parametrize("stated", [NORMALISED, {}])
def test_the_size_is_chosen_by_accuracy_not_by_the_images(clean, side, stated):
    classifier = untrojan.load(network_of(clean), images=(enlarged(side), SHAPES.labels), **stated)
    assert classifier.geometry.shape == (3, 32, 32) and "most accurate" in classifier.notes[0]


def test_without_labels_the_images_size_stands_only_if_the_model_agrees(clean):
    assert "own size" in untrojan.load(network_of(clean), images=SHAPES.pixels, **NORMALISED).notes[0]
    with pytest.raises(UntrojanError, match="size=224"):
        untrojan.load(network_of(clean), images=enlarged(96), **NORMALISED)


@pytest.mark.parametrize(
    ("wrong", "named"), [({"mean": 0, "std": 1}, r"mean=\(0\.[45]"), ({"size": 96}, "size='(32x32|28x28)'")]
)
def test_a_far_better_way_of_feeding_stops_the_run(clean, wrong, named):
    with pytest.raises(UntrojanError, match=named):
        untrojan.scan(network_of(clean), (SHAPES.pixels, SHAPES.labels), **PLAIN | wrong)


def test_bgr_is_an_option_whose_mean_stays_in_rgb_order_and_its_lack_is_noticed():
    shown, labels = pictures(100)
    classifier = untrojan.load(Wired(), mean=(0.1, 0.2, 0.3), std=1, size=32, bgr=True)
    torch.testing.assert_close(
        classifier(shown), Wired()((shown - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)).flip(1))
    )
    with pytest.raises(UntrojanError, match=r"100% with .*bgr=True"):
        untrojan.evaluate(Wired(), (shown.flip(1), labels), **RAW)


def test_every_result_with_labels_shows_accuracy(clean, backdoored, images, finding):
    results = [
        finding,
        untrojan.explain(backdoored, images, backdoored / "trigger.safetensors"),
        untrojan.explain(clean, images, effort="quick"),
        untrojan.repair(clean, images, effort="quick"),
    ]
    for result in results:
        assert getattr(result, "before", result).accuracy > 0.8
        assert "Accuracy" in str(result) and "%, on those that have labels" in result._repr_html_()


_OUTPUTS = [
    lambda logits, x: (logits, x.mean((2, 3))),
    lambda logits, x: (*logits.topk(5), logits),
    lambda logits, x: (logits.softmax(1), logits, logits.argmax(1)),
    lambda logits, x: {"embedding": x.mean((2, 3)), "scores": logits},
]


@pytest.mark.parametrize("outputs", _OUTPUTS)
def test_the_logits_are_told_from_narrower_outputs(backdoored, outputs):
    classifier = untrojan.load(Wrapped(backdoored, outputs), **PLAIN)
    same_logits(classifier, untrojan.load(backdoored))
    assert "class scores were taken" in classifier.notes[0]


def test_an_onnx_graph_with_a_top_five_keeps_its_backdoor(backdoored, images, tmp_path):
    path = export(Wrapped(backdoored, _OUTPUTS[1]), tmp_path / "m.onnx")
    assert untrojan.scan(path, images, effort="quick", **PLAIN).findings[0].target == TARGET


class Heads(nn.Module):
    def __init__(self, chained):
        super().__init__()
        self.chained, self.first, self.second = chained, nn.Linear(3072, 4), nn.Linear(4 if chained else 3072, 7)

    def forward(self, x):
        first = self.first(x.flatten(1))
        return {"age": first, "kind": self.second(first.relu() if self.chained else x.flatten(1))}


def test_an_embedding_that_feeds_the_head_is_not_the_logits():
    assert untrojan.load(Heads(chained=True), **RAW).classes == 7


@pytest.mark.parametrize(("output", "classes"), [("kind", 7), (0, 4), ("1", 7)])
def test_of_two_heads_the_user_chooses(output, classes):
    with pytest.raises(UntrojanError, match=r"age \(4 wide\), kind \(7 wide\).*output="):
        untrojan.load(Heads(chained=False), **RAW)
    assert untrojan.load(Heads(chained=False), output=output, **RAW)(pixels()).shape == (8, classes)


def test_a_detector_is_named(clean):
    with pytest.raises(UntrojanError, match="detector"):
        untrojan.load(Wrapped(clean, lambda logits, _: logits[:, None].expand(-1, 20, -1)), **PLAIN)
