"""The entry point of NIST's TrojAI evaluations: scan one model, and write one probability."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

import untrojan
from untrojan.cli.options import Effort, loading, running, taking
from untrojan.cli.terminal import terminal
from untrojan.core import files

app = Typer(add_completion=False)
_SUREST = 0.98  # TrojAI scores by cross-entropy, under which one certain mistake costs without bound


@app.command()
@taking(running, loading)
def detect(
    model: Annotated[str, Option("--model_filepath")],
    result_file: Annotated[Path, Option("--result_filepath", help="Gets the probability of a backdoor.")],
    scratch: Annotated[Path | None, Option("--scratch_dirpath", help="Gets the report.")] = None,
    examples: Annotated[str | None, Option("--examples_dirpath")] = None,
    effort: Effort = "standard",
    **options: Any,
) -> None:
    """TrojAI's models are pickled modules, which need --trust-code."""
    with terminal(options.pop("verbose")) as show:
        files.refuse_overwrite([result_file], [model, examples, options["labels"]])
        result = untrojan.scan(model, examples, effort=effort, **options)
        probability = 0.5 if result.verdict == "inconclusive" else min(max(result.score, 1 - _SUREST), _SUREST)
        files.write(result_file, f"{probability:.4f}\n")
        show(str(result))
        if scratch:
            result.save(scratch / "untrojan")


def main(arguments: list[str] | None = None) -> None:
    app(arguments, prog_name="untrojan-trojai")
