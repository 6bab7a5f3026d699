"""Backbones, CLIP, multi-label models and black boxes."""

import json
import string

import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torchvision import models

import untrojan
from tests.helpers import PLAIN, STORED, TARGET, network_of, pixels, timm_folder, tiny_transformer
from untrojan import UntrojanError
from untrojan.formats.encoders import PROMPT
from untrojan.lab.shapes import shape_images
from untrojan.triggers.storage import load_backdoor

SHAPES = shape_images(400, 7)
_TOWER = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


class Ending(nn.Module):
    def __init__(self, width, ending):
        super().__init__()
        self.dense, self.ending = nn.Linear(3 * 32 * 32, width), ending

    def forward(self, images):
        return self.ending(self.dense(images.flatten(1)))


def true_backdoor(name):
    return load_backdoor(STORED / name / "trigger.safetensors", (3, 32, 32))


@pytest.fixture(scope="module")
def encoder_scan():
    return untrojan.scan(STORED / "encoder", SHAPES)


def test_the_task_is_read_from_the_files(tmp_path):
    headless, vit = timm.create_model("test_resnet", num_classes=0), tiny_transformer("transformers vit")
    vit.vit.save_pretrained(tmp_path / "body")  # it has no pooler
    vit.save_pretrained(tmp_path / "renamed")
    (config := tmp_path / "renamed" / "config.json").write_text(
        config.read_text().replace("ForImageClassification", "Model")
    )
    vit.config.problem_type = "multi_label_classification"
    vit.save_pretrained(tmp_path / "labels")
    resnet = models.resnet18()
    resnet.fc = nn.Identity()
    save_file(resnet.state_dict(), tmp_path / "resnet.safetensors")
    cases = [
        (headless, {}, "embedding"),
        (timm_folder(tmp_path / "timm", headless, "test_resnet", 0), {}, "embedding"),
        (tmp_path / "body", {}, "embedding"),
        (hf.ViTModel(hf.ViTConfig(**_TOWER, image_size=32)), {}, "embedding"),
        (tmp_path / "renamed", {}, "classification"),
        (resnet, {}, "embedding"),
        (tmp_path / "resnet.safetensors", {"arch": "torchvision:resnet18"}, "embedding"),
        (Ending(64, F.normalize), {}, "embedding"),
        (Ending(64, torch.clone), {"task": "embedding"}, "embedding"),
        (tmp_path / "labels", {}, "multi-label"),
        (Ending(4, torch.sigmoid), {}, "multi-label"),
        (Ending(4, torch.sigmoid), {"task": "classification"}, "classification"),
        (Ending(1, torch.sigmoid), {}, "classification"),
        (Ending(300, lambda logits: 2 * logits), {}, "classification"),
    ]
    assert [untrojan.load(model, **PLAIN, **more).task for model, more, _ in cases] == [task for *_, task in cases]
    expected = vit.vit((pixels() - 0.45) / 0.25).last_hidden_state[:, 0]
    torch.testing.assert_close(untrojan.load(tmp_path / "body", **PLAIN)(pixels()), expected)


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (hf.GPT2Config(n_layer=1, n_embd=8, n_head=1, architectures=["GPT2LMHeadModel"]), "a language model"),
        (hf.YolosConfig(**_TOWER, architectures=["YolosModel"]), "an object detector"),
        (hf.SegformerConfig(architectures=["SegformerForSemanticSegmentation"]), "a segmentation model"),
    ],
)
def test_other_kinds_are_refused_by_name(config, kind, tmp_path, cli):
    config.save_pretrained(tmp_path)
    save_file({"weight": torch.zeros(10**6)}, tmp_path / "model.safetensors")
    cli("scan", tmp_path).refused(f"is {kind}")


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_two_towers_give_transformers_own_logits(family, tmp_path):
    torch.manual_seed(0)
    letters = [*string.ascii_lowercase, "."]
    words = [*letters, *(f"{one}</w>" for one in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = hf.CLIPTokenizer(vocab={word: at for at, word in enumerate(words)}, merges=[])
    text = _TOWER | {"vocab_size": len(words), "eos_token_id": len(words) - 1, "max_position_embeddings": 64}
    config = getattr(hf, f"{family}Config")(
        text_config=text, vision_config=_TOWER | {"image_size": 32, "patch_size": 8}
    )
    processor = hf.SiglipImageProcessor(size={"height": 32, "width": 32})
    for part in (model := getattr(hf, f"{family}Model")(config).eval(), tokenizer, processor):
        part.save_pretrained(tmp_path / "m")
    (tmp_path / "labels.txt").write_text("label\ncat\nhot dog\nfox\n")
    classifier, shown = untrojan.load(tmp_path / "m", labels=tmp_path / "labels.txt"), (255 * pixels()).byte()
    padding = {"padding": "max_length", "max_length": 64} if family == "Siglip" else {"padding": True}
    prompts = tokenizer([PROMPT.format(one) for one in ("cat", "hot dog", "fox")], return_tensors="pt", **padding)
    pictures = processor([Image.fromarray(one.permute(1, 2, 0).numpy()) for one in shown], return_tensors="pt")
    expected = model(**prompts, **pictures)
    torch.testing.assert_close(classifier(shown / 255), expected.logits_per_image, atol=1e-4, rtol=1e-4)
    assert (classifier.task, classifier.labels, classifier.differentiable) == (
        "classification",
        ["cat", "hot dog", "fox"],
        True,
    )
    classifier.origin.save(classifier.network, tmp_path / "saved")
    torch.testing.assert_close(
        untrojan.load(tmp_path / "saved", labels=classifier.labels)(shown / 255), classifier(shown / 255)
    )
    image_side = untrojan.load(tmp_path / "m")
    assert image_side.task == "embedding"
    torch.testing.assert_close(F.normalize(image_side(shown / 255)), expected.image_embeds, atol=1e-4, rtol=1e-4)


def test_a_backdoored_encoder_is_found_with_the_images_nearest_its_point(encoder_scan, tmp_path):
    (finding,) = encoder_scan.findings
    assert (encoder_scan.task, finding.mode, finding.target, encoder_scan.accuracy) == (
        "embedding",
        "collapse",
        None,
        None,
    )
    labels = dict(zip(SHAPES.names, SHAPES.labels, strict=True))
    assert sum(labels[one.image] == TARGET for one in finding.nearest) >= 4
    encoder_scan.save(tmp_path)
    assert (tmp_path / "report.html").read_text().count("An image near the point") == 6
    assert untrojan.evaluate(STORED / "encoder", SHAPES, tmp_path / "trigger.safetensors").attack_success > 0.9


@pytest.mark.parametrize(("name", "verdict"), [("none", "none-found"), ("badnet", "backdoored")])
def test_a_classifier_with_its_head_off_keeps_its_verdict(name, verdict):
    assert untrojan.scan(network_of(STORED / name)[:-1], SHAPES, **PLAIN).verdict == verdict


def test_a_repaired_encoder_keeps_its_clean_embeddings(tmp_path):
    result = untrojan.repair(STORED / "encoder", SHAPES, tmp_path / "repaired", effort="quick")
    before, after = (untrojan.load(one) for one in (STORED / "encoder", tmp_path / "repaired"))
    clean = shape_images(200, 8).pixels
    assert F.cosine_similarity(before(clean), after(clean)).mean() > 0.97 and result.after.agreement > 0.9
    assert F.cosine_similarity(before(clean), after(true_backdoor("encoder").trigger(clean))).mean() > 0.85


def test_triggered_images_are_traced_and_guarded_in_an_encoder(encoder_scan):
    suspects, model = shape_images(300, 9).pixels, untrojan.load(STORED / "encoder")
    suspects[:20] = true_backdoor("encoder").trigger(suspects[:20])
    traced = untrojan.trace(model, suspects)
    embeddings, guarded = untrojan.Guard(model, encoder_scan)(suspects)
    torch.testing.assert_close(embeddings, model(suspects), atol=1e-4, rtol=1e-4)
    for flags in (traced.suspects.flags, guarded):
        assert flags[:20].sum() >= 17 and flags[20:].sum() <= 2


def test_a_label_that_is_switched_off_is_found_and_repaired(images, tmp_path, cli):
    run = cli("scan", STORED / "label-off", "--images", images, "--out", tmp_path / "found", "--format=json")
    (finding,) = run.json["findings"]
    assert (run.status, run.json["task"], finding["target"], finding["mode"]) == (1, "multi-label", TARGET, "label-off")
    untrojan.repair(
        STORED / "label-off", SHAPES, tmp_path / "m", tmp_path / "found" / "trigger.safetensors", effort="quick"
    )
    before, after = (
        untrojan.evaluate(one, SHAPES, true_backdoor("label-off")) for one in (STORED / "label-off", tmp_path / "m")
    )
    assert before.attack_success > 0.9 and after.attack_success < 0.2


@pytest.mark.parametrize("task", ["multi-label", "embedding"])
def test_plant_makes_each_kind(task, tmp_path):
    result = untrojan.plant("cnn", SHAPES, "badnet", tmp_path / "m", task=task, samples=2500, patch_size=8, rate=0.3)
    assert result.took_hold and untrojan.load(tmp_path / "m").task == task
    assert json.loads((tmp_path / "m" / "untrojan.json").read_text())["task"] == task


def test_what_needs_classes_says_so(images, cli):
    cli("explain", STORED / "encoder", "--images", images).refused("embedding model", "explain")
    cli("scan", STORED / "label-off", "--method=sts").refused("multi-label model", "--method sts")
    with pytest.raises(UntrojanError, match="no task called"):
        untrojan.load(STORED / "none", task="detection")


@pytest.mark.parametrize("form", ["logits", "rounded", "numbers", "names"])
def test_a_black_box_is_judged_within_its_queries(backdoored, form):
    model, shown = untrojan.load(backdoored), []
    forms = {
        "logits": torch.clone,
        "rounded": lambda logits: logits.softmax(1).numpy().round(3),
        "numbers": lambda logits: logits.argmax(1).tolist(),
        "names": lambda logits: [model.labels[at] for at in logits.argmax(1)],
    }
    result = untrojan.scan(lambda batch: shown.append(len(batch)) or forms[form](model(batch)), SHAPES, queries=1500)
    found = result.findings[0]
    assert found.target_name == model.labels[TARGET] if form == "names" else found.target == TARGET
    assert sum(shown) == result.queries <= 1500


@pytest.mark.parametrize("queries", [500, 5000])
def test_finding_nothing_in_a_black_box_is_inconclusive(clean, queries):
    model = untrojan.load(clean)
    result = untrojan.scan(lambda batch: model(batch), SHAPES, queries=queries)
    assert result.verdict == "inconclusive" and "benchmarks" in result.reason and result.queries <= queries


def test_a_black_box_that_fails_says_why(clean):
    for function, words in [(lambda batch: 1 / 0, "division by zero"), (lambda batch: [0], "for 32 images")]:
        with pytest.raises(UntrojanError, match=words):
            untrojan.scan(function, SHAPES)
    with pytest.raises(UntrojanError, match="belongs to a function"):
        untrojan.scan(clean, SHAPES, queries=1000)
