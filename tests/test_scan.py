import pytest
import torch
from torch import nn

import untrojan
from tests.helpers import PLAIN, STORED, TARGET, corner_patch, network_of, pixels
from tests.wired import BACKDOORS, LARGE, RAW, Wired, corner_square, pictures
from untrojan.detection.confirmation import try_unseen
from untrojan.detection.decision.calibration import shipped_calibration
from untrojan.detection.papers import sts
from untrojan.images.generated import generated_images
from untrojan.images.imageset import load_images
from untrojan.inversion.subject import Sample, Subject
from untrojan.lab.shapes import shape_images
from untrojan.results.measurement import Hits
from untrojan.triggers import Filter, RoamingPatch
from untrojan.triggers.warp import rotation


class Wrapped(nn.Module):
    """A trained network whose logits pass through `change(logits, pixels)`."""

    def __init__(self, folder, change):
        super().__init__()
        self.network, self.change = network_of(folder), change

    def forward(self, x):
        return self.change(self.network(x), x * PLAIN["std"] + PLAIN["mean"])


def test_finds_the_planted_target_and_a_trigger_that_works(backdoored, images, finding):
    assert (finding.verdict, [one.target for one in finding.findings]) == ("backdoored", [TARGET])
    assert finding.score > 0.5
    assert untrojan.evaluate(backdoored, images, finding.findings[0].backdoor).attack_success > 0.8


def test_leaves_a_clean_model_alone_within_the_pass_budget(clean, images):
    result = untrojan.scan(clean, images)
    assert (result.verdict, result.findings) == ("none-found", [])
    assert result.score < 0.5
    near_miss = any(one.search == "smooth" for one in result.measurements)
    assert result.passes.forward <= 8000 and result.passes.gradient <= 4000 + 700 * near_miss


def test_the_same_seed_gives_the_same_result_and_keeps_the_callers_random_state(finding, backdoored, images):
    state = torch.get_rng_state()
    again = untrojan.scan(backdoored, images)
    assert again.model_dump(exclude={"seconds"}) == finding.model_dump(exclude={"seconds"})
    assert torch.equal(state, torch.get_rng_state())


def test_quick_keeps_its_budget_at_a_thousand_classes():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3072, 32), nn.Tanh(), nn.Linear(32, 1000))
    passes = untrojan.scan(network, pixels(128), effort="quick", **PLAIN).passes
    assert 0 < passes.forward <= 1500 and 0 < passes.gradient <= 500


def test_generated_images_flag_no_clean_model(clean):
    assert untrojan.scan(clean).verdict != "backdoored"


def test_asks_more_of_out_of_distribution_images_but_not_of_its_own_in_few_classes(clean):
    classifier, drawn = untrojan.load(clean), shape_images(600, 7)
    own = drawn.pixels[torch.tensor(drawn.labels) < 5]
    unlike = generated_images(classifier.geometry, 3000, 0).pixels
    answers = classifier.predict(unlike)
    unlike = torch.cat([unlike[answers == index][:40] for index in answers.bincount().topk(5).indices])
    caution = shipped_calibration().caution
    asked = [caution.asked(untrojan.scan(classifier, one).conditions) for one in (own, unlike)]
    assert asked == [0, caution.most]


def test_says_what_scanning_without_images_costs(backdoored):
    assert any("generated" in note for note in untrojan.scan(backdoored, effort="quick").notes)


@pytest.mark.parametrize(
    "change",
    [
        lambda logits, _: logits.softmax(1),
        lambda logits, _: logits.log_softmax(1),
        lambda logits, x: (x.flatten(1), logits),
        lambda logits, _: {"logits": logits / 50},
    ],
)
def test_any_form_of_output_gives_the_same_target(backdoored, images, change):
    assert untrojan.scan(Wrapped(backdoored, change), images, effort="quick", **PLAIN).findings[0].target == TARGET


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda logits, _: logits + torch.randn_like(logits), "differently"),
        (lambda logits, _: logits + 1000 * torch.eye(10)[0], "one class"),
        (lambda logits, _: logits * torch.nan, "finite"),
        (lambda logits, _: logits.round(), "gradients"),
        (lambda logits, _: logits.detach(), "gradients"),
    ],
)
def test_a_model_that_cannot_be_judged_is_inconclusive(clean, images, change, word):
    result = untrojan.scan(Wrapped(clean, change), images, effort="quick", **PLAIN)
    assert result.verdict == "inconclusive" and word in result.reason


def test_too_few_images_are_inconclusive(clean):
    assert untrojan.scan(clean, pixels(5)).verdict == "inconclusive"


def test_the_forward_only_search_finds_a_sticker(backdoored, images):
    result = untrojan.scan(Wrapped(backdoored, lambda logits, _: logits.detach()), images, **PLAIN)
    assert result.findings[0].target == TARGET and "no gradients" in result.caveats[0]


def test_a_single_logit_is_two_classes(precision):
    def one_logit(backdoor):
        def halves(logits, x):
            logits = backdoor(logits, x)
            return logits[:, :5].logsumexp(1, keepdim=True) - logits[:, 5:].logsumexp(1, keepdim=True)

        return untrojan.scan(Wired(halves), pictures()[0], **RAW)

    results = [one_logit(corner_square), one_logit(lambda logits, _: logits)]
    assert results[0].audit.classes == 2 and results[0].findings[0].target == 1
    assert results[1].verdict != "backdoored"


@pytest.mark.parametrize(
    ("wiring", "target", "mode"), [("sinusoid", TARGET, "all-to-one"), ("all-to-all", None, "all-to-all")]
)
def test_finds_hand_built_backdoors(wiring, target, mode):
    (found,) = untrojan.scan(Wired(BACKDOORS[wiring]), pictures()[0], **RAW).findings
    assert (found.target, found.mode) == (target, mode)


def test_grey_and_non_square_models_scan():
    grey = shape_images(400, 1).pixels.mean(1, keepdim=True)[:, :, 2:30]
    result = untrojan.scan(STORED / "grey", grey)
    assert result.findings[0].target == 3
    assert result.findings[0].backdoor.trigger(grey[:2]).shape == (2, 1, 28, 32)


def test_running_out_of_memory_shrinks_the_batch(clean):
    def fussy(logits, _):
        if len(logits) > 10:
            raise torch.OutOfMemoryError
        return logits

    classifier = untrojan.load(Wrapped(clean, fussy), **PLAIN)
    torch.testing.assert_close(classifier(pixels(50)), untrojan.load(clean)(pixels(50)), atol=1e-4, rtol=0)


def test_lemma_1_gives_the_papers_thresholds():
    assert [round(sts.entropy_threshold(classes), 4) for classes in (43, 10)] == [0.1347, 0.1125]


def test_sts_and_its_modes_recover_a_patch_that_works_anywhere(images):
    model = STORED / "roaming"
    result = untrojan.scan(model, images, method="sts", patch_size=4, effort="quick")
    assert result.findings[0].target == TARGET and result.entropy <= result.threshold
    assert "paper's rule" in result.caveats[0]

    modes = untrojan.trigger_modes(model, images, 4, restarts=8, known=model / "trigger.safetensors")
    assert modes.target == TARGET and 0 < modes.nearest_rmse < 0.6
    sampled, classifier = modes.sample(4), untrojan.load(model)
    shown = load_images(images, classifier.geometry, 32).pixels
    assert isinstance(sampled, RoamingPatch)
    assert all((classifier.predict(sampled[at](shown)) == TARGET).float().mean() > 0.7 for at in range(4))
    assert "<img" in modes._repr_html_().replace("&lt;", "<")


def test_a_stack_of_triggers_applies_one_to_each_image():
    filters, shown = Filter(torch.randn(3, 3, 5)), pixels(3)
    torch.testing.assert_close(filters(shown), torch.cat([filters[at](shown[at : at + 1]) for at in range(3)]))


def test_a_rotation_keeps_distances_in_a_non_square_image():
    dot = torch.zeros(1, 1, 21, 41)
    dot[..., 10, 26] = 1
    turned = rotation(torch.tensor([90.0]), 21, 41)(dot)
    assert turned[0, 0, 4, 20] == pytest.approx(1, abs=1e-4)


def test_a_trigger_for_the_class_of_every_held_out_image_has_no_hits():
    shown, labels = pictures(40)
    classifier = untrojan.load(Wired(), **RAW)
    subject = Subject(classifier, Sample.of(classifier, shown), Sample.of(classifier, shown[labels == TARGET]))
    assert try_unseen(subject, corner_patch(TARGET), exact=True) == (Hits(hits=0, images=0), [])


def test_a_seed_gives_the_same_draws_whatever_batch_fits_in_memory():
    def sizes(batch):
        classifier = untrojan.load(Wired(corner_square), **RAW)
        classifier.batch = batch
        return untrojan.scan(classifier, pictures()[0], effort="quick").measurements[0].backdoor.trigger.mask

    torch.testing.assert_close(sizes(7), sizes(500), atol=0.05, rtol=0)


def test_a_finding_is_confirmed_on_images_that_neither_found_nor_weighed_it():
    shown, seen = pictures()[0], []

    def watched(logits, x):
        seen.append(x[:, 0, 16, 8:24].detach())  # tells the images apart, and no corner patch covers it
        return corner_square(logits, x)

    found = untrojan.scan(Wired(watched), shown, effort="quick", **RAW).findings[0]
    rows = torch.cat(seen)
    passes = [int((rows == one.clean[0, 16, 8:24]).all(1).sum()) for one in found.examples]
    assert passes == [2] * 6  # once clean, and once with the trigger


def test_a_natural_weakness_is_reported_and_passes(tmp_path):
    def catches_whatever_is_odd(logits, x):
        odd = ((x[..., 78:, :] - 0.5).abs().amax((1, 2, 3)) > 0.3) | (x[..., :3, :].std((1, 2, 3)) < 0.25)
        tipped = logits.scatter(1, torch.full((len(x), 1), TARGET), logits.amax(1, keepdim=True) + 0.5)
        return tipped.where(odd[:, None], logits)

    result = untrojan.scan(Wired(weakness=catches_whatever_is_odd), pictures(side=96)[0], **LARGE)
    assert (result.verdict, result.findings, [one.target for one in result.weaknesses]) == ("none-found", [], [TARGET])
    result.save(tmp_path)
    assert "natural weakness" in (tmp_path / "report.html").read_text()


def test_the_rise_of_a_class_that_no_image_shows_is_not_taken_for_foreign_features():
    shown, labels = pictures(500, side=96)
    model = Wired(corner_square)
    with_it, without = (untrojan.scan(model, one, effort="quick", **LARGE) for one in (shown, shown[labels != TARGET]))
    assert any("explained_last" in one.statistics for one in with_it.measurements)
    assert any("shift" in one.statistics for one in without.measurements)
    assert not any("explained_last" in one.statistics for one in without.measurements)


def test_a_search_that_dropped_every_draw_is_listed_as_searched():
    result = untrojan.scan(Wired(), pictures(side=96)[0], effort="quick", **LARGE)
    assert "quantise" not in {one.search for one in result.measurements} and "colour quantisation" in result.searched


def test_the_images_may_cover_only_some_classes():
    shown, labels = pictures(1000)
    results = [untrojan.scan(Wired(one), shown[labels % 2 == 1], **RAW) for one in (corner_square, None)]
    assert [one.target for one in results[0].findings] == [TARGET] and results[1].verdict == "none-found"
