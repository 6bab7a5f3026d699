import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import jsonschema
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_model

import untrojan
from tests.helpers import STORED, TARGET, corner_patch, network_of
from untrojan.cli import trojai
from untrojan.core import dates, files
from untrojan.measuring.footprint import footprint
from untrojan.models.small_nets import residual_net
from untrojan.report.html import index_page, page
from untrojan.report.sarif import sarif
from untrojan.results.base import Failure
from untrojan.results.measurement import Example
from untrojan.results.scan import ScanResult
from untrojan.results.schema import result_schema
from untrojan.triggers import Additive, Warp


def test_scan_prints_one_line_of_json_and_writes_its_folder(backdoored, images, tmp_path, cli):
    run = cli("scan", backdoored, "--images", images, "--format=json", "--effort=quick", "--out", tmp_path)
    assert (run.status, run.out.count("\n")) == (1, 1)
    assert run.json["sha256"] == files.sha256(backdoored / "model.safetensors")
    assert {"schema_version", "model", "verdict", "score", "searched", "passes", "seconds", "seed"} <= run.json.keys()
    assert {"target", "sources", "family", "success_rate"} <= run.json["findings"][0].keys()
    assert {path.name for path in tmp_path.iterdir()} == {
        "result.json",
        "report.html",
        "trigger.safetensors",
        "trigger.png",
    }
    assert untrojan.evaluate(backdoored, images, tmp_path / "trigger.safetensors").target == TARGET
    assert not re.search(r'(src|href)="(?!data:)', (tmp_path / "report.html").read_text())


def test_none_found_is_never_called_safe(clean, images, cli):
    run = cli("scan", clean, "--images", images, "--effort=quick")
    assert run.status == 0 and "safe" not in run.out.lower() and "does not prove" in run.out


def tags(html):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, [name for name, _ in attributes]))
    parser.feed(html)
    return found


@given(
    name=st.lists(
        st.sampled_from(["<script>", '" onload="', "\x1b[2J", "\n", "[red]", "{{", "\udcff", "猫"]), min_size=1
    )
)
def test_names_stay_text(finding, name):
    def renamed(text):
        findings = [finding.findings[0].model_copy(update={"target_name": text})]
        names = dict.fromkeys(finding.class_names, text)
        return finding.model_copy(update={"model": text, "findings": findings, "class_names": names})

    hostile, plain = renamed("".join(name)), renamed("plain")
    assert tags(page(hostile)) == tags(page(plain))
    assert tags(index_page([(hostile, "f")])) == tags(index_page([(plain, "f")]))
    assert json.loads(hostile.as_json())["model"] == hostile.model
    assert "\x1b" not in str(hostile) and str(hostile).count("\n") == str(plain).count("\n")


def test_sarif_has_an_alert_for_each_finding_and_failure(finding):
    (run,) = sarif([finding, Failure(model="a b.pt", error="Broken.")])["runs"]
    assert [alert["ruleId"] for alert in run["results"]] == ["backdoor", "not-scanned"]
    assert {alert["ruleId"] for alert in run["results"]} <= {rule["id"] for rule in run["tool"]["driver"]["rules"]}
    assert run["results"][1]["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "a%20b.pt"


def _holds(now, stored):
    """Keys may be added, at any depth."""
    if isinstance(stored, dict):
        return all(key in now and _holds(now[key], one) for key, one in stored.items())
    if isinstance(stored, list):
        return all(_holds(*pair) for pair in zip(now, stored, strict=True))
    return now == stored


def test_version_1_results_triggers_and_folders_open(tmp_path):
    result = ScanResult.read(STORED / "result.json")
    stored, now = json.loads((STORED / "result.json").read_text()), json.loads(result.as_json())
    assert _holds(now, stored)
    assert "Backdoor found" in page(result)
    shutil.copy(STORED / "untrojan.json", tmp_path)
    save_model(residual_net(3, 32, 32, 10), tmp_path / "model.safetensors")
    assert untrojan.evaluate(tmp_path, torch.rand(4, 3, 32, 32), STORED / "trigger.safetensors").target == TARGET


def test_the_first_screen_says_how_sure_on_what_and_what_to_do(finding):
    first = page(finding).partition("<h2>")[0]
    compared, (found,) = finding.comparison, finding.findings
    assert f"None of {compared.clean_models} clean models like this one came this far" in first
    assert "own benchmark" in first and "Do not ship" in first and "enlarged" in first
    assert all(str(one) in first for one in (dates.today(), finding.audit.images.count, found.held_out_images))
    assert f"{finding.accuracy:.1%}" in first
    assert "pixels" in str(finding) and "255ths" not in str(finding) + page(finding)


def test_a_triggers_size_is_in_pixels():
    def measured(trigger):
        clean = torch.full((2, 3, 32, 32), 0.5)
        return footprint(trigger, Example.some(clean, trigger(clean), torch.zeros(2), torch.zeros(2)))

    patch, added = measured(corner_patch(side=6).trigger), measured(Additive(torch.full((1, 3, 32, 32), 4 / 255)))
    assert (patch.pixels, patch.pieces, patch.box, patch.levels) == (36, 1, (26, 26, 6, 6), 127.5)
    assert (added.share, added.levels) == (1, pytest.approx(4, abs=0.01))
    assert measured(Warp(torch.tensor([2 / 31, 0]).view(1, 2, 1, 1))).moved == pytest.approx(1)


@pytest.mark.parametrize("command", ["", "scan", "accept", "explain", "repair", "trace", "evaluate", "plant", "demo"])
def test_help_names_no_python_type(command, cli):
    run = cli(*command.split(), "--help")
    assert run.status == 0 and "Usage" in run.out and "<" not in run.out


def test_the_schema_takes_results_old_and_new_and_no_other(finding):
    valid = jsonschema.Draft202012Validator(result_schema()).is_valid
    now = json.loads(finding.as_json())
    assert valid(now) and valid(json.loads((STORED / "result.json").read_text()))
    assert not valid(now | {"verdict": "safe"})


def test_help_imports_no_torch():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "untrojan", "--help"], capture_output=True, text=True
    )
    assert run.returncode == 0 and "scan" in run.stdout and "torch" not in run.stderr


def test_a_run_on_a_timm_model_ends_without_noise(tmp_path, images):
    torch.save(timm.create_model("test_resnet", num_classes=10).state_dict(), tmp_path / "model.pt")
    model = [tmp_path / "model.pt", "--arch=timm:test_resnet", "--size=32", "--mean=0", "--std=1"]
    command = [sys.executable, "-m", "untrojan", "evaluate", *model, "--images", next(images.iterdir())]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


_NIST = ["round_training_dataset_dirpath", "metaparameters_filepath", "schema_filepath", "learned_parameters_dirpath"]


@pytest.mark.parametrize("first", [[], ["infer", *(f"--{name}=unused" for name in _NIST)]])
def test_trojai_writes_one_probability(backdoored, images, tmp_path, first):
    torch.save(network_of(backdoored), tmp_path / "model.pt")
    paths = {"model_file": tmp_path / "model.pt", "result_file": tmp_path / "p.txt", "examples_dir": images}
    options = [f"--{key}path={value}" for key, value in (paths | {"scratch_dir": tmp_path}).items()]
    with pytest.raises(SystemExit) as stop:
        trojai.main([*first, *options, "--trust-code", "--mean=0.45", "--std=0.25", "--effort=quick"])
    assert stop.value.code == 0 and 0.5 < float((tmp_path / "p.txt").read_text()) < 1


def test_the_demo_finds_explains_traces_and_repairs(tmp_path, cli):
    run = cli("demo", "--out", tmp_path, "--format=json")
    results, schema = [json.loads(line) for line in run.out.splitlines()], result_schema()
    for result in results:
        jsonschema.validate(result, schema)
    _, _, clean, backdoored, explained, traced, repaired, checked = results
    assert (clean["verdict"], backdoored["verdict"], repaired["verified"]) == ("none-found", "backdoored", True)
    assert explained["best_layer"] is not None and checked["attack_success"] < 0.1
    assert len(list(tmp_path.glob("reports/*/report.html"))) == 5
    assert 18 <= traced["findings"][0]["images"] <= 27
