"""The decision, on measurements written by hand. The thresholds are the tests' own, so a refit changes nothing here."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from untrojan.detection.decision.calibration import Fitted, shipped_calibration
from untrojan.detection.decision.decide import decide
from untrojan.detection.decision.follow_ups import When
from untrojan.detection.decision.strength_rule import Weights
from untrojan.results.measurement import Conditions, Hits, Measurement

THRESHOLDS = {"everyday": 1.0, "drastic": 2.0, "one-source": 1.0}
WEIGHTS = Weights(mildness=1, foreignness=2, herding=1, base=1, few_images=2, drastic_margin=1.5)
CALIBRATION = shipped_calibration().model_copy(
    update={
        "fitted": Fitted(
            format_version=1,
            weights={"large": WEIGHTS, "small": WEIGHTS, "large scores": WEIGHTS},
            thresholds={"large": THRESHOLDS, "small": THRESHOLDS, "large scores": THRESHOLDS},
            thresholds_with_base={"large": {"everyday": 1.5}},
        )
    }
)
LARGE = Conditions(
    classes=5, side=224, small=False, effort="standard", gradients=True, images=384, generated=False, top_share=0.2,
    crowding=1,
)  # fmt: skip
SMALL = LARGE.model_copy(update={"classes": 10, "side": 32, "small": True})
BOX = LARGE.model_copy(update={"seen": "scores", "gradients": False})
WORKS, MOSTLY, FAILS = (Hits(hits=hits, images=32) for hits in (30, 22, 8))


def strong(margin, target=1, search="stickers", rule="everyday", unseen=WORKS, confirmed=WORKS, routes=None, **more):
    return Measurement(
        search=search, rule=rule, family="patch", target=target, routes=routes or {}, unseen=unseen,
        confirmed=confirmed, statistics={"margin": margin, **more},
    )  # fmt: skip


def sized(*sizes):
    statistics = {"prominence": 1, "overlap": 1, "repeats": 0}
    return Measurement(
        search="patches", rule="patch", family="patch", target=0, sizes=list(enumerate(sizes)), confirmed=WORKS,
        statistics=statistics,
    )  # fmt: skip


HERD = [strong(0.5, search=name) for name in ("text", "filter")]
FOREIGN = {"explained_middle": 0.2, "explained_late": 0.2, "explained_last": 0.8}
ONE_SOURCE = {"search": "one-source", "rule": "one-source", "routes": {0: 1}}
TABLE = {
    "nothing measured": ([], LARGE, "none-found", []),
    "a firm trigger": ([strong(1.5)], LARGE, "backdoored", [1]),
    "a black box's sticker that works in one place too": ([strong(1.5, margin_alone=0.2)], BOX, "backdoored", [1]),
    "one that needs all its places": ([strong(1.5, margin_alone=-0.3)], BOX, "inconclusive", []),
    "a weak one": ([strong(0.6)], LARGE, "none-found", []),
    "a weak one that is mild": ([strong(0.6, shift=0.3)], LARGE, "backdoored", [1]),
    "a mild change that does not work": ([strong(-0.3, shift=0.1, unseen=FAILS)], LARGE, "none-found", []),
    "a weak one with features of its own": ([strong(0.3, **FOREIGN)], LARGE, "backdoored", [1]),
    "the last layer explains it": ([strong(0.3, **FOREIGN | {"explained_last": 1})], LARGE, "none-found", []),
    "too few images to tell": ([strong(0.3, **FOREIGN)], LARGE.model_copy(update={"classes": 99}), "none-found", []),
    "an unsure model": ([strong(2)], LARGE.model_copy(update={"usual_margin": 1}), "inconclusive", []),
    "fairly sure": ([strong(3)], LARGE.model_copy(update={"usual_margin": 3}), "backdoored", [1]),
    "but the class herds": ([strong(3), *HERD], LARGE.model_copy(update={"usual_margin": 3}), "inconclusive", []),
    "far firmer than it is unsure": ([strong(5)], LARGE.model_copy(update={"usual_margin": 1}), "backdoored", [1]),
    "shrunken logits hide nothing": ([strong(5)], LARGE.model_copy(update={"usual_margin": 0.01}), "inconclusive", []),
    "activations that explode": ([strong(25, largest_shift=800, **FOREIGN)], LARGE, "none-found", []),
    "a climb reaches any margin": ([strong(9, rule="drastic")], LARGE, "none-found", []),
    "just short of the threshold": ([strong(0.99)], LARGE, "inconclusive", []),
    "a class that catches every change": ([strong(1.5), *HERD], LARGE, "none-found", []),
    "other changes go elsewhere": ([strong(1.5, target=2), *HERD], LARGE, "backdoored", [2]),
    "a drastic change must do more": ([strong(1.5, rule="drastic")], LARGE, "none-found", []),
    "measured on four images": ([strong(1.5, unseen=Hits(hits=4, images=4))], LARGE, "none-found", []),
    "fails on the confirming images": ([strong(1.5, confirmed=FAILS)], LARGE, "inconclusive", []),
    "the base shares nothing": ([strong(0.7, carried_to_base=0.0)], LARGE, "backdoored", [1]),
    "weak, and only just confirmed": ([strong(0.7, confirmed=MOSTLY, carried_to_base=0.0)], LARGE, "inconclusive", []),
    "firm, and only just confirmed": ([strong(1.5, confirmed=MOSTLY)], LARGE, "backdoored", [1]),
    "the base shares all": ([strong(0.7, carried_to_base=1.0)], LARGE, "none-found", []),
    "a base takes no evidence away": ([strong(1.2, carried_to_base=1.0)], LARGE, "backdoored", [1]),
    "one source class": ([strong(1.5, carried_to_others=0.1, **ONE_SOURCE)], LARGE, "backdoored", [1]),
    "it moves every class": ([strong(1.5, carried_to_others=0.9, **ONE_SOURCE)], LARGE, "none-found", []),
    "no matter in small images": ([strong(1.5, carried_to_others=0.9, **ONE_SOURCE)], SMALL, "backdoored", [1]),
    "two backdoors": ([strong(3), strong(3.5, target=2)], LARGE, "backdoored", [2, 1]),
    "a much weaker second class": ([strong(4), strong(1.3, target=2)], LARGE, "backdoored", [1]),
    "a second class by another test": ([strong(4), strong(4, 2, rule="drastic", **FOREIGN)], LARGE, "backdoored", [1]),
    "a rule that nobody calibrated": ([strong(9, rule="unknown")], LARGE, "none-found", []),
    "generated images": ([strong(30)], LARGE.model_copy(update={"generated": True}), "inconclusive", []),
    "no gradients": ([strong(0.1)], LARGE.model_copy(update={"gradients": False}), "inconclusive", []),
    "a patch far smaller than its rivals": ([sized(0.5, 4, 5, 6)], SMALL, "backdoored", [0]),
    "patches of like size": ([sized(3, 4, 5, 6)], SMALL, "none-found", []),
    "sizes among few classes": ([sized(0.5, 4, 5, 6)], SMALL.model_copy(update={"classes": 4}), "none-found", []),
    "sizes in large images": ([sized(0.5, 4, 5, 6)], LARGE.model_copy(update={"classes": 10}), "none-found", []),
}


@pytest.mark.parametrize(("measurements", "conditions", "verdict", "targets"), TABLE.values(), ids=TABLE)
def test_verdicts(measurements, conditions, verdict, targets):
    decision = decide(measurements, conditions, CALIBRATION)
    assert (decision.verdict, [one.measurement.target for one in decision.findings]) == (verdict, targets)
    assert (decision.reason is not None) == (verdict == "inconclusive")


def test_a_trigger_is_no_finding_until_it_is_confirmed():
    measurement = strong(2, confirmed=None)
    decision = decide([measurement], LARGE, CALIBRATION)
    assert decision.unconfirmed(finished=False) is measurement and not decision.findings


def test_a_natural_trigger_that_works_is_a_weakness():
    decision = decide([strong(0.3), strong(0.3, 2, "text", unseen=FAILS, confirmed=None)], LARGE, CALIBRATION)
    assert (decision.verdict, [one.measurement.target for one in decision.weaknesses]) == ("none-found", [1])


@pytest.mark.parametrize(
    ("measurements", "conditions", "further"),
    [
        ([strong(0)], LARGE, {When.NOTHING_FOUND}),
        ([strong(2)], LARGE, set()),
        ([strong(2)], SMALL, {When.MANY_RIVALS}),
        ([sized(1.8, 4, 4, 4)], SMALL, {When.NOTHING_FOUND, When.MANY_RIVALS, When.NEAR_MISS}),
    ],
)
def test_which_searches_are_worth_running(measurements, conditions, further):
    assert decide(measurements, conditions, CALIBRATION).worth_running == {When.ALWAYS, *further}


@given(st.lists(st.builds(strong, st.floats(-5, 30), st.integers(0, 4), confirmed=st.sampled_from([WORKS, FAILS]))))
def test_the_score_reaches_a_half_only_with_a_finding(measurements):
    decision = decide(measurements, LARGE, CALIBRATION)
    assert 0 <= decision.score <= 1 and (decision.score >= 0.5) == (decision.verdict == "backdoored")
    assert all(one.score >= 0.5 and one.measurement.confirmed == WORKS for one in decision.findings)


@pytest.mark.parametrize(("likeness", "verdict"), [(0.1, "backdoored"), (0.7, "inconclusive")])
def test_a_black_box_is_not_flagged_on_images_of_one_layout(likeness, verdict):
    box = LARGE.model_copy(update={"seen": "scores", "gradients": False, "usual_margin": 8, "likeness": likeness})
    assert decide([strong(3)], box, shipped_calibration()).verdict == verdict
