"""The commands that a report suggests. Each carries every option that the scan was given."""

import shlex
from pathlib import Path

from untrojan.results.scan import ScanResult

_REPAIRED_ENDINGS = {"ONNX": ".onnx", "timm": "", "transformers": "", "untrojan folder": ""}


def next_commands(result: ScanResult) -> list[str]:
    audit = result.audit
    if audit.format in ("module", "function") or audit.options is None:
        return []
    images = "IMAGES" if audit.images.source in ("generated", "memory") else audit.images.source
    options = {"images": images, **audit.options, **({"seed": str(result.seed)} if result.seed else {})}
    model = f"./{result.model}" if result.model.startswith("-") else result.model
    given = shlex.join([model, *(_flag(keyword, value) for keyword, value in options.items())])
    if not result.findings:
        return [] if audit.settings["effort"] == "thorough" else [f"untrojan scan {given} --effort thorough"]
    given += " --effort thorough" * (audit.settings["effort"] == "thorough")  # a shorter scan may not find it again
    ending = (
        Path(result.model).suffix if audit.format == "Keras" else _REPAIRED_ENDINGS.get(audit.format, ".safetensors")
    )
    commands = [
        f"untrojan explain {given} --out explained",
        f"untrojan repair {given} --out {shlex.quote(f'repaired{ending}')}",
    ]
    repairable = not result.conditions or result.conditions.gradients
    return commands[result.task != "classification" : 1 + repairable]


def _flag(keyword: str, value: str) -> str:
    name = keyword.replace("_", "-")
    if keyword in ("bgr", "trust_code"):
        return f"--{name}" if value == "True" else "--rgb"
    return f"--{name}={value}"
