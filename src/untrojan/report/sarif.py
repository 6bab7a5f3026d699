"""Scan results as SARIF 2.1.0, in the form that GitHub's code scanning takes."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from untrojan.core.errors import printable
from untrojan.core.version import __version__
from untrojan.report.wording import describe, headline
from untrojan.results.base import Failure
from untrojan.results.scan import ScanResult
from untrojan.results.waiver import Waiver

_RULES = {
    "backdoor": ("error", "9.0", "The model has a backdoor", "Run untrojan repair on it, or do not ship it."),
    "inconclusive": ("warning", "5.0", "The model could not be judged", "Follow the message, and scan again."),
    "not-scanned": ("warning", "4.0", "The model was not scanned", "Follow the message, and scan again."),
}


def sarif(results: Sequence[ScanResult | Failure]) -> dict[str, Any]:
    rules = [
        {
            "id": name,
            "shortDescription": {"text": title},
            "fullDescription": {"text": f"{title}. {advice}"},
            "help": {"text": advice},
            "defaultConfiguration": {"level": level},
            "properties": {"security-severity": severity, "tags": ["security", "AML.T0018.000"]},
        }
        for name, (level, severity, title, advice) in _RULES.items()
    ]
    run = {
        "tool": {"driver": {"name": "untrojan", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": True}],  # or GitHub drops every alert; a failure is an alert here
        "results": [alert for result in results for alert in _alerts(result)],
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


def _alerts(result: ScanResult | Failure) -> list[dict[str, Any]]:
    if isinstance(result, Failure):
        return [_alert("not-scanned", result.model, headline(result), "")]
    if result.verdict == "inconclusive":
        return [_alert("inconclusive", result.model, headline(result), result.sha256)]
    return [
        _alert(
            "backdoor",
            result.model,
            f"Backdoor found: {describe(one)}. {one.evidence} {one.not_waived or ''}".strip(),
            f"{result.sha256}/{one.target}" + "/off" * (one.mode == "label-off"),
        )
        | _suppressions(one.waiver)
        for one in result.findings
    ]


def _suppressions(waiver: Waiver | None) -> dict[str, Any]:
    if waiver is None:
        return {}
    justification = f"Until {waiver.until}: {printable(waiver.reason)}"
    return {"suppressions": [{"kind": "external", "justification": justification}]}


def _alert(rule: str, model: str, message: str, identity: str) -> dict[str, Any]:
    path = Path(model)
    path = (
        path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    )  # GitHub wants the checkout's paths
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
    # SARIF reads brackets as links and braces as placeholders.
    text = printable(message).translate({ord("["): "\\[", ord("]"): "\\]", ord("{"): "{{", ord("}"): "}}"})
    return {
        "ruleId": rule,
        "level": _RULES[rule][0],
        "message": {"text": text},
        "suppressions": [],  # all of a run's alerts must have the list, or none
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}}],
        "partialFingerprints": {
            "primaryLocationLineHash": hashlib.sha256(f"{rule}/{uri}/{identity}".encode()).hexdigest()
        },
    }
