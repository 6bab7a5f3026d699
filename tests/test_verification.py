"""A repair is verified only if trying to break it fails."""

import pytest
import torch

import untrojan
from tests.helpers import PLAIN, TARGET, corner_patch, pixels, tiny_transformer
from tests.wired import RAW, Wired, fires_on, pictures
from untrojan.core.seeding import seeded
from untrojan.repairing import checks, job
from untrojan.repairing.attack import OWN, Attack, attacked
from untrojan.results.repair import Challenge, Condition

_SOUND = Condition(verdict="none-found", score=0.1, target_share=0.1)
_FAILED = Challenge(kind=OWN, refined=False, target=0, images=48, success=0, pull=0)


def _exact_square(x):
    """Highest for a white 5x5 square in the corner, and low for a smaller or a larger one."""
    inner = x[..., -5:, -5:].mean((1, 2, 3))
    return inner - (x[..., -6:, -6:].mean((1, 2, 3)) * 36 - inner * 25) / 11


@pytest.mark.parametrize("survives", [True, False])
def test_a_box_that_works_at_one_size_only_is_found_beside_a_dead_trigger(survives):
    model = untrojan.load(Wired(fires_on(_exact_square, 0.42, 0.005) if survives else None), **RAW)
    shown, dead = pictures(200)[0], corner_patch(TARGET, side=2)
    assert untrojan.evaluate(model, shown, dead).net_success < 0.02
    with seeded(0):
        attack = Attack(attacked(model, shown), [dead])
        broken = {one.kind for one, _ in attack.challenges(attack.screened(())) if checks.excess(one, True) > 1}
    assert ("plain boxes" in broken) == survives and (survives or not broken)


@pytest.mark.parametrize(
    "fault",
    [
        {"verdict": "inconclusive"},
        {"agreement": 0.6},
        {"target_share": 0.02},
        {"attack_success": 0.4},
        {"unpaired_success": 0.4, "unpaired_baseline": 0.2},
    ],
)
def test_each_fault_denies_verification(fault):
    def doubts(after):
        return checks.signs_of_a_backdoor(after, [_FAILED], False) + checks.signs_of_harm(_SOUND, after, 200, 0.05)

    assert not doubts(_SOUND) and len(doubts(_SOUND.model_copy(update=fault))) == 1


def test_a_trigger_that_still_pulls_denies_it_though_it_works_on_no_image():
    assert checks.signs_of_a_backdoor(_SOUND, [_FAILED.model_copy(update={"pull": 0.4})], False)
    assert checks.signs_of_a_backdoor(_SOUND, [], False)  # nothing could be tried


def test_a_repair_that_changes_nothing_says_why_it_failed_and_what_to_try(
    backdoored, images, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr("untrojan.repairing.loop.unlearn", lambda *_: None)
    run = cli("repair", backdoored, "--images", images, "--out", tmp_path / "out", "--effort=quick")
    text = " ".join(run.out.split())
    assert run.status == 3 and "still too easy to force" in text and "To try: Give images that carry" in text


def test_every_attempt_is_verified_on_images_that_it_was_not_fitted_to(backdoored, images, monkeypatch):
    fitted, aside, pools = [], [], []

    class Idle(job.RepairLoop):
        def run(self):
            fitted.append(self.pixels)
            pools.append(len(self.evidence.groups[0]) + len(self.evidence.breakers))
            self.kinds = [set() for _ in self.evidence.groups]
            return self.original.edited(lambda _: None)

    def examine(model, shown, *rest):
        aside.append(shown.pixels)
        assert rest[-1] == [TARGET]
        return untrojan.scan(model, shown, effort="quick")

    monkeypatch.setattr(job, "RepairLoop", Idle)
    monkeypatch.setattr(job, "examine", examine)
    result = untrojan.repair(backdoored, images)
    assert (result.verified, result.attempts) == (False, 2) and pools[1] > pools[0]
    for one, other in (*zip(fitted, aside, strict=True), aside):
        assert torch.cdist(one.flatten(1), other.flatten(1)).min() > 0.1


def test_orthogonalising_is_not_fitted_on_the_images_that_verify_it(monkeypatch):
    fitted, survey = [], job.survey
    monkeypatch.setattr(job, "survey", lambda *given: fitted.append(given[1]) or survey(*given))
    untrojan.repair(
        tiny_transformer("timm vit"), pixels(33), None, corner_patch(), method="orthogonalize", effort="quick", **PLAIN
    )
    assert len(fitted[0].images) == 22
