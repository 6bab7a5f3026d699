"""The contract that every search keeps."""

import pytest
import torch

import untrojan
from tests.helpers import TARGET
from tests.wired import BACKDOORS, LARGE, RAW, SOURCE, Wired, fires_on, pictures
from untrojan.detection.decision.calibration import shipped_calibration
from untrojan.detection.decision.decide import decide
from untrojan.detection.decision.follow_ups import When
from untrojan.detection.search import Search
from untrojan.detection.searches import SEARCHES
from untrojan.detection.searches.additive import AdditivePatterns
from untrojan.results.scan import ScanResult
from untrojan.triggers import Additive, Backdoor

PIXELS, _ = pictures()


@pytest.fixture
def searches():
    """The list of searches, for a test to change."""
    kept = list(SEARCHES)
    yield SEARCHES
    SEARCHES[:] = kept


@pytest.mark.parametrize("search", SEARCHES, ids=lambda search: search.name)
def test_a_search_finds_its_kind_of_backdoor_and_nothing_in_the_clean_twin(search, searches, precision, monkeypatch):
    earlier = [AdditivePatterns] if search.when == When.NEAR_MISS else []  # which names its suspects
    searches[:] = [*earlier, search]
    monkeypatch.setattr(search, "when", When.ALWAYS)
    fed = (LARGE if search.large_only else RAW) | {"task": search.tasks[0]}
    searched, unseen = (pictures(count, count, fed["size"])[0] for count in (400, 100))
    backdoored, clean = (untrojan.scan(Wired(one), searched, **fed) for one in (BACKDOORS[search.name], None))

    own = [one for one in backdoored.measurements if one.search == search.name]
    best = max(decide(own, backdoored.conditions, shipped_calibration()).weighed, key=lambda one: one.evidence)
    assert best.score > 0.7 and search.description in backdoored.searched
    assert best.measurement.target == {"all-to-all": None, "free-blends": 0}.get(search.name, TARGET)
    assert (best.measurement.routes == {SOURCE: TARGET}) == (search.name == "one-source")
    backdoor = best.measurement.backdoor
    assert untrojan.evaluate(Wired(BACKDOORS[search.name]), unseen, backdoor, **fed).attack_success > 0.7
    assert clean.verdict == "none-found" and clean.score < 0.3


def test_a_search_from_outside_the_package_is_run_judged_and_listed(searches):
    class Darkening(Search):
        name, description, budgets = "darkening", "dimmed pictures", {"quick": 0.3}

        def run(self):
            dimmed = Additive(torch.full((1, *self.subject.shape), -self.budget))
            answers = self.subject.classifier.predict(dimmed(self.subject.search.pixels))
            return [self.with_strength(Backdoor(dimmed, int(answers.mode().values)), "everyday", "darkening")]

    model = Wired(fires_on(lambda x: -x.mean((1, 2, 3)), -0.25, 0.001))
    assert "dimmed pictures" not in untrojan.scan(model, PIXELS, effort="quick", **RAW).searched
    searches.append(Darkening)
    result = untrojan.scan(model, PIXELS, effort="quick", **RAW)
    assert "dimmed pictures" in result.searched
    assert (result.findings[0].family, result.findings[0].target) == ("darkening", TARGET)
    assert "dimmed pictures" in untrojan.scan(Wired(), PIXELS, **RAW).not_searched


def test_coverage_names_every_search_once():
    result = untrojan.scan(Wired(), PIXELS, effort="quick", **RAW)
    listed = [search.description for search in SEARCHES if "classification" in search.tasks]
    assert sorted(result.searched + result.not_searched[:-1]) == sorted(listed)
    assert "warps" in result.not_searched and "stickers and logos" in result.searched


def test_a_stored_result_is_decided_again_with_no_model(finding, tmp_path):
    finding.save(tmp_path)
    stored = ScanResult.read(tmp_path / "result.json")
    again = decide(stored.measurements, stored.conditions, shipped_calibration())
    assert (again.verdict, again.score, again.unconfirmed(finished=True)) == (finding.verdict, finding.score, None)
    assert [one.measurement.target for one in again.findings] == [TARGET]
