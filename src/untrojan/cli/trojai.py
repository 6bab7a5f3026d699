"""The entry point of NIST's TrojAI evaluations: scan one model, and write one probability."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

import untrojan
from untrojan.cli.options import Effort, loading, running, taking
from untrojan.cli.plain_help import Command
from untrojan.cli.terminal import terminal
from untrojan.core import files
from untrojan.core.errors import UntrojanError

app = Typer(add_completion=False)
_SUREST = 0.98  # TrojAI scores by cross-entropy, under which one certain mistake costs without bound
_UNUSED = Option(
    "--round_training_dataset_dirpath",
    "--metaparameters_filepath",
    "--schema_filepath",
    "--learned_parameters_dirpath",
    "--scale_parameters_filepath",
    "--source_dataset_dirpath",
    metavar="PATH",
    help="Accepted and ignored: untrojan learns nothing from a round's models.",
)


@app.command(cls=Command)
@taking(running, loading)
def infer(
    model: Annotated[str, Option("--model_filepath", metavar="FILE")],
    result_file: Annotated[
        Path, Option("--result_filepath", metavar="FILE", help="Gets the probability of a backdoor.")
    ],
    mode: Annotated[Literal["infer"], Argument(help="The only mode that untrojan needs.")] = "infer",
    scratch: Annotated[Path | None, Option("--scratch_dirpath", metavar="DIR", help="Gets the report.")] = None,
    examples: Annotated[str | None, Option("--examples_dirpath", metavar="DIR")] = None,
    unused: Annotated[str | None, _UNUSED] = None,
    effort: Effort = "standard",
    **options: Any,
) -> None:
    """TrojAI's models are pickled modules, which need --trust-code."""
    with terminal(options.pop("verbose")) as show:
        files.refuse_overwrite([result_file], [model, examples, options["labels"]])
        if result_file.exists() and not re.fullmatch(rb"(0\.\d+\s*)?", result_file.read_bytes()):
            raise UntrojanError(f"{result_file} holds something other than a probability; choose another file.")
        result_file.unlink(missing_ok=True)
        result = untrojan.scan(model, examples, effort=effort, **options)
        probability = 0.5 if result.verdict == "inconclusive" else min(max(result.score, 1 - _SUREST), _SUREST)
        files.write(result_file, f"{probability:.4f}\n")
        if scratch:
            result.save(scratch / "untrojan")
        show(str(result))


def main(arguments: list[str] | None = None) -> None:
    app(arguments, prog_name="untrojan-trojai")
