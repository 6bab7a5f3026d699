"""A waiver turns the gate green for one finding, in one model, until a date, and for nothing else."""

import datetime
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import untrojan
from tests.helpers import PLAIN, STORED, TARGET
from untrojan.core import dates
from untrojan.detection.waivers import outputs_hash, read_waivers, with_waivers
from untrojan.lab.shapes import shape_images
from untrojan.report.sarif import sarif

ROOT = Path(__file__).parent.parent
LATER = dates.today() + datetime.timedelta(30)
REASON = "Reviewed: <b>our</b> own stamp."


@pytest.fixture(scope="module")
def reviewed(finding, tmp_path_factory):
    finding.save(folder := tmp_path_factory.mktemp("reviewed"))
    return folder / "result.json"


@pytest.fixture
def waivers(reviewed, tmp_path, cli):
    assert cli("accept", reviewed, "--reason", REASON, "--until", LATER, "--to", tmp_path / "w.toml").status == 0
    return tmp_path / "w.toml"


@pytest.fixture
def gate(images, waivers, cli):
    return lambda *more: cli("scan", "--images", images, "--effort=quick", "--accept", waivers, *more)


def test_a_waived_finding_passes_wherever_the_model_lies_and_stays_in_the_report(gate, backdoored, tmp_path):
    run = gate(shutil.copytree(backdoored, tmp_path / "moved"), "--out", tmp_path / "o", "--format=json")
    (finding,) = run.json["findings"]
    assert (run.status, run.json["verdict"], finding["waiver"]["until"]) == (0, "backdoored", str(LATER))
    report = (tmp_path / "o" / "report.html").read_text()
    assert "Backdoor found, and waived" in report and "&lt;b&gt;our" in report
    assert untrojan.ScanResult.read(tmp_path / "o" / "result.json").gate == "waived"


def test_other_weights_are_not_waived(gate, backdoored, tmp_path):
    state = load_file((model := shutil.copytree(backdoored, tmp_path / "badnet")) / "model.safetensors")
    max(state.values(), key=torch.numel).view(-1)[0] += 0.01
    save_file(state, model / "model.safetensors")
    run = gate(model)
    assert run.status == 1 and "other weights" in run.out


def test_another_target_is_not_waived(gate, backdoored, waivers):
    waivers.write_text(waivers.read_text().replace(f"target = {TARGET}", f"target = {TARGET + 1}"))
    run = gate(backdoored)
    assert run.status == 1 and "another target" in run.out


def test_a_waiver_holds_to_its_last_day_even_where_results_are_reused(gate, backdoored, tmp_path, monkeypatch):
    shutil.copytree(backdoored, tmp_path / "models" / "m")
    runs = []
    for days in (-1, 0, 1):
        monkeypatch.setattr(dates, "today", lambda days=days: LATER + datetime.timedelta(days))
        runs.append(gate(tmp_path / "models", "--out", tmp_path / "o", "--format=json"))
    assert [(run.status, run.json["reused"]) for run in runs] == [(0, False), (0, True), (1, False)]
    assert "ran out" in next(tmp_path.glob("o/*/report.html")).read_text()


def test_a_waiver_for_one_set_of_weights_passes_no_other(tmp_path):
    first = load_file(STORED / "badnet" / "model.safetensors")
    second = {key: one * 1.01 if one.ndim == 2 else one for key, one in first.items()}
    torch.save({"state_dict": first, "state_dict_ema": second}, tmp_path / "m.pt")
    (waivers := tmp_path / "w.toml").touch()
    gates, options = [], {"arch": "resnet", "effort": "quick", "accept": waivers, **PLAIN}
    for _ in range(3):
        gates.append((result := untrojan.scan(tmp_path / "m.pt", shape_images(136, 7), **options)).gate)
        untrojan.accept(result, "Reviewed.", LATER, waivers)
    assert gates == ["backdoored", "backdoored", "waived"]


def test_the_hash_follows_all_that_decides_the_outputs_and_nothing_else(finding):
    def hashed(**changes):
        return outputs_hash(finding.model_copy(update={"audit": finding.audit.model_copy(update=changes)}))

    fed, files = finding.audit.preprocessing, finding.audit.files
    deciding = {"arch": "cnn", "arch_sha256": "0", "output": "aux", "task": "multi-label", "labels_sha256": "0"}
    deciding |= {"preprocessing": fed | {"bgr": True}, "files": files | {"untrojan.json": "0"}}
    assert len({hashed(), *(hashed(**{key: value}) for key, value in deciding.items())}) == 1 + len(deciding)
    renamed = {f"other-{name}": digest for name, digest in files.items()}
    assert hashed() == hashed(files=renamed, device="cuda", date="2030-01-01", settings={}, base_sha256="0")


@given(reason=st.text(st.sampled_from("a猫\"'\\\n\t#=[]\x1b "), min_size=1).filter(str.strip))
def test_accepting_again_renews_and_keeps_what_else_the_file_has(finding, tmp_path_factory, reason):
    path = tmp_path_factory.mktemp("waivers") / "w.toml"
    other = f'# Ours.\n[[waiver]]\nsha256 = "{"0" * 64}"\ntarget = "collapse"\nreason = "x"\nuntil = "2020-01-01"\n'
    path.write_text(other, encoding="utf-8-sig", newline="\r\n")
    for text in ("first", reason):
        untrojan.accept(finding, text, LATER, path)
    assert [one.reason for one in read_waivers(path)] == ["x", reason.strip()]
    assert "# Ours." in path.read_text() and tomllib.loads(path.read_text())["format_version"] == 1


def test_a_version_1_file_still_waives_its_finding(finding):
    assert with_waivers(finding, read_waivers(STORED / "waivers.toml")).gate == "waived"


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [("--until", "2020-01-01", "is past"), ("--until", "1/2/2030", "no date"), ("--reason", " ", "empty")],
)
def test_accept_refuses_what_would_never_hold(reviewed, option, value, words, tmp_path, cli):
    cli("accept", reviewed, "--reason=x", "--until", LATER, "--to", tmp_path / "w.toml", option, value).refused(words)
    assert not (tmp_path / "w.toml").exists()


def test_other_files_are_refused_and_left_alone(reviewed, clean, tmp_path, cli):
    (other := tmp_path / "pyproject.toml").write_text("[project]\n")
    terms = "--reason=x", "--until", LATER, "--to"
    cli("accept", reviewed, *terms, other).refused("no valid file of waivers", "project")
    cli("accept", other, *terms, tmp_path / "w.toml").refused("no result of a scan")
    cli("accept", STORED / "result.json", *terms, tmp_path / "w.toml").refused("scan again")
    cli("scan", clean, "--accept", tmp_path / "w.toml").refused("w.toml")
    assert other.read_text() == "[project]\n"


def test_sarif_follows_its_schema_and_suppresses_only_what_is_waived(finding, waivers):
    if not (schema := Path(sys.prefix, "sarif", "sarif-schema.json")).exists():
        pytest.skip("make test fetches SARIF's schema")
    unsure = finding.model_copy(update={"verdict": "inconclusive", "reason": "No.", "findings": []})
    log = sarif([with_waivers(finding, read_waivers(waivers)), finding, unsure, untrojan.Failure(model="m", error="x")])
    jsonschema.validate(log, json.loads(schema.read_bytes()))
    suppressions = [alert["suppressions"] for alert in log["runs"][0]["results"]]
    assert suppressions == [
        [{"kind": "external", "justification": f"Until {LATER}: {REASON}"}],
        [],
        [],
        [],
    ]


@pytest.mark.parametrize("waived", [False, True])
def test_the_github_action_fails_the_job_unless_the_finding_is_waived(waived, backdoored, images, waivers, tmp_path):
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    (step,) = (one for one in action["runs"]["steps"] if one.get("id") == "scan")
    shutil.copytree(backdoored, tmp_path / "a $(model)")
    (tmp_path / "untrojan").symlink_to(sys.prefix)  # as the step before installs it
    given = {
        "models": "a $(model)\n",
        "images": images,
        "accept": waivers if waived else "",
        "options": "--effort quick",
    }
    inputs = {
        f"${{{{ inputs.{name} }}}}": given.get(name, one.get("default")) for name, one in action["inputs"].items()
    }
    runner = {
        "RUNNER_TEMP": tmp_path,
        "GITHUB_ACTION_PATH": ROOT,
        "GITHUB_OUTPUT": "output",
        "GITHUB_STEP_SUMMARY": "md",
    }
    variables = runner | {name: inputs[expression] for name, expression in step["env"].items()}
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    run = subprocess.run(["bash", "-c", step["run"]], cwd=tmp_path, env=environment)
    outputs = dict(line.split("=") for line in (tmp_path / "output").read_text().splitlines())
    kept, uploaded = (
        json.loads(Path(path).read_text())["runs"][0]["results"]
        for path in (tmp_path / "untrojan-reports" / "untrojan.sarif", outputs["open-alerts"])
    )
    assert run.returncode == int(outputs["status"]) == len(uploaded) == (not waived)
    assert len(kept) == 1 and "Backdoor found" in (summary := (tmp_path / "md").read_text()) and "<b>" not in summary
