"""The GitHub Action's script: scan, keep the SARIF, write the job's summary, and exit as the scan did."""

import html
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

_OUTCOMES = {0: "passed", 1: "found a backdoor", 3: "could not tell"}
_ERROR = 2


def _input(name: str) -> str:
    return os.environ.get(f"INPUT_{name}", "").strip()


def _arguments() -> list[str]:
    if (self_test := _input("SELF_TEST").lower()) not in ("true", "false"):
        raise SystemExit("untrojan: self-test must be true or false.")
    paths = [f"--{name.lower()}={_input(name)}" for name in ("IMAGES", "ACCEPT", "OUT") if _input(name)]
    models = [line.strip() for line in _input("MODELS").splitlines() if line.strip()]
    options = [*shlex.split(_input("OPTIONS")), *paths, *["--self-test"] * (self_test == "true"), "--format=sarif"]
    return [*options, "--", *models]


def _append(variable: str, text: str) -> None:
    with Path(os.environ[variable]).open("a", encoding="utf-8") as file:
        print(text, file=file)


def _line(alert: dict[str, Any]) -> str:
    model = alert["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
    waivers = "".join(f" {one['justification']}" for one in alert["suppressions"])
    return f"{model}: {alert['message']['text']}{waivers}"


def _report(sarif: str) -> None:
    (Path(_input("OUT")) / "untrojan.sarif").write_text(sarif, encoding="utf-8")
    (run,) = (log := json.loads(sarif))["runs"]
    for line in map(_line, run["results"]):
        print(f"untrojan: {line.replace('##[', '## [')}")  # the runner would read that as a command
        _append("GITHUB_STEP_SUMMARY", f"<pre>{html.escape(line)}</pre>\n")
    # Code scanning ignores suppressions, and closes an alert only once it is left out.
    run["results"] = [alert for alert in run["results"] if not alert["suppressions"]]
    (open_alerts := Path(os.environ["RUNNER_TEMP"]) / "untrojan-open.sarif").write_text(json.dumps(log))
    _append("GITHUB_OUTPUT", f"open-alerts={open_alerts}")


def main() -> int:
    # With -P, nothing in the checkout can stand in for a module.
    scan = subprocess.run([sys.executable, "-P", "-m", "untrojan", "scan", *_arguments()], stdout=subprocess.PIPE)
    sarif = scan.stdout.decode().strip()
    status = scan.returncode if sarif.startswith("{") and scan.returncode in _OUTCOMES else _ERROR
    _append("GITHUB_OUTPUT", f"status={status}")
    _append("GITHUB_STEP_SUMMARY", f"### untrojan {_OUTCOMES.get(status, 'failed')}\n")
    if sarif.startswith("{"):
        Path(_input("OUT")).mkdir(parents=True, exist_ok=True)
        _report(sarif)
    return status


if __name__ == "__main__":
    sys.exit(main())
