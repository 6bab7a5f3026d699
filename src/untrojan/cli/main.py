"""The command line: parse, call, print. Torch is imported only once a command runs."""

import gc
import json
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from typer import Argument, Option, Typer

import untrojan
from untrojan.cli.options import (
    RUNNING,
    Effort,
    Folder,
    Format,
    Images,
    Model,
    OptionalImages,
    Target,
    TriggerFile,
    grouped,
    known_trigger,
    loading,
    recipe,
    running,
    taking,
)
from untrojan.cli.plain_help import Command, Group
from untrojan.cli.terminal import DONE, ERROR, FOUND, UNSURE, tell, terminal
from untrojan.core import files
from untrojan.core.errors import FAILURES, printable, sentence
from untrojan.lab.names import AttackName

if TYPE_CHECKING:
    from untrojan.results.base import Failure, Result
    from untrojan.results.scan import ScanResult

app = Typer(
    cls=Group,
    help=untrojan.__doc__,
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_GATE, _PAPERS = "As a release gate", "The two papers' own detectors"
# With several results, the first present wins.
_STATUSES = {"backdoored": FOUND, "error": ERROR, "inconclusive": UNSURE, "none-found": DONE, "waived": DONE}


def _rendered(result: Result | Failure, form: str, brief: bool = False) -> str:
    from untrojan.report.text import summary

    return summary(result, brief) if form == "text" else result.as_json()


def _save(result: Result, out: Path | None) -> None:
    if out:
        result.save(out)
        tell(f"Report: {out / 'report.html'}")


def _exit_after(scanned: ScanResult | None) -> None:
    """For a command that had nothing to do, because its scan could not tell."""
    raise SystemExit(UNSURE if scanned and scanned.verdict == "inconclusive" else DONE)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"untrojan {untrojan.__version__}")
        raise SystemExit(DONE)


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None: ...


@app.command(cls=Command)
@taking(running)
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the models and reports go.")] = Path("untrojan-demo"),
    form: Format = "text",
    **options: Any,
) -> None:
    """Train a clean and a backdoored model, scan both, then explain, trace and repair the second. Needs no network."""
    with terminal(options.pop("verbose")) as show:
        from untrojan.cli.demo import run_demo

        for result in run_demo(out, **options):
            show(_rendered(result, form) + "\n" * (form == "text"))


@app.command(cls=Command)
@taking(running, loading)
def scan(
    models: Annotated[
        list[str], Argument(metavar="MODEL", help="Model files, folders, folders of models or Hugging Face names.")
    ],
    images: OptionalImages = None,
    out: Folder = None,
    form: Annotated[
        Literal["text", "json", "sarif"], Option("--format", metavar="NAME", help="text, json or sarif.")
    ] = "text",
    effort: Effort = "standard",
    self_test: Annotated[
        bool,
        Option(
            "--self-test",
            help="Plant test backdoors in copies of the model, and scan those too.",
            rich_help_panel=_GATE,
        ),
    ] = False,
    accept: Annotated[
        str | None, grouped(_GATE, "FILE", "Waivers for reviewed findings, from untrojan accept.")
    ] = None,
    method: Annotated[
        Literal["auto", "sts", "weights"], grouped(_PAPERS, "auto|sts|weights", "auto is untrojan's own scan.")
    ] = "auto",
    patch_size: Annotated[int | None, grouped(_PAPERS, "N", "sts: the trigger's side, if known.", min=1)] = None,
    grid: Annotated[
        bool, Option("--grid", help="sts: try every side up to --patch-size.", rich_help_panel=_PAPERS)
    ] = False,
    ray: Annotated[
        str | None, grouped(RUNNING, "[ADDRESS]", "Scan as Ray tasks, on a local Ray or at this address.")
    ] = None,
    **options: Any,
) -> None:
    """Search for a backdoor. Exit status: 0 nothing found or all waived, 1 found, 2 error, 3 inconclusive."""
    options |= {"method": method, "effort": effort, "patch_size": patch_size, "grid": grid}
    options |= {"self_test": self_test, "accept": accept}
    with terminal(options.pop("verbose")) as show:
        from untrojan.batch.scan_many import expand
        from untrojan.report.folder import clear_folder
        from untrojan.report.sarif import sarif
        from untrojan.results.base import Failure

        results: list[ScanResult | Failure] = []
        try:
            inputs = [images, options["labels"], accept]
            if len(models) == 1 and expand(models, inputs) == models and not ray:
                if out:
                    clear_folder(out, [*models, *inputs])
                _save(single := untrojan.scan(models[0], images, **options), out)
                results.append(single)
                if form != "sarif":
                    show(_rendered(single, form))
            else:
                for result in untrojan.scan_many(models, images, out=out, ray=ray, **options):
                    results.append(result)
                    if form != "sarif":
                        show(_rendered(result, form, brief=True))
        except FAILURES as error:
            results += [Failure(model=model, error=sentence(error)) for model in models]
            raise
        finally:
            if form == "sarif" and results:
                show(json.dumps(sarif(results), indent=2))
    verdicts = {getattr(result, "gate", "error") for result in results}
    raise SystemExit(next(status for verdict, status in _STATUSES.items() if verdict in verdicts))


@app.command(cls=Command)
def accept(
    result: Annotated[str, Argument(metavar="RESULT.json", help="What the scan wrote to its --out.")],
    reason: Annotated[str, Option(metavar="TEXT", help="Why the findings can be lived with. Reports quote it.")],
    until: Annotated[str, Option(metavar="DATE", help="The last day on which the waivers hold: YYYY-MM-DD.")],
    to: Annotated[Path, Option(metavar="FILE.toml", help="The file of waivers, new or to add to.")],
) -> None:
    """Waive a scan's findings after a review, for this very model and until a date."""
    with terminal(verbose=False) as show:
        for one in untrojan.accept(result, reason, until, to):
            show(printable(f"{one.model}: the finding for target {one.target} is waived until {one.until}."))
        tell(f"Add --accept {to} to the scan.")


@app.command(cls=Command)
@taking(running, known_trigger, loading)
def explain(
    model: Model, images: Images, out: Folder = None, effort: Effort = "standard", form: Format = "text", **options: Any
) -> None:
    """Show where a backdoor lives in the network. With no trigger given, a scan recovers one first."""
    with terminal(options.pop("verbose")) as show:
        from untrojan.report.folder import clear_folder

        if out:
            scans = options["trigger"] is None and options["triggered"] is None
            clear_folder(out, [model, images, *options.values()], triggers=scans)
        result = untrojan.explain(model, images, effort=effort, **options)
        _save(result, out)
        show(_rendered(result, form))
    _exit_after(result.scan)


@app.command(cls=Command)
@taking(running, known_trigger, loading)
def repair(
    model: Model,
    images: Images,
    out: Annotated[
        Path, Option(metavar="PATH", help="The repaired model's file or folder; the report goes beside it.")
    ],
    method: Annotated[
        Literal["auto", "orthogonalize", "refit", "unlearn"],
        Option(metavar="NAME", help="auto, orthogonalize, refit or unlearn. auto is unlearn, which works best."),
    ] = "auto",
    effort: Effort = "standard",
    form: Format = "text",
    **options: Any,
) -> None:
    """Take a backdoor out of the weights. Exit status 3 means an inconclusive scan or an unverified repair."""
    with terminal(options.pop("verbose")) as show:
        from untrojan.report.folder import check_folder

        beside = out.absolute().with_name(f"{out.absolute().name}.report")
        files.refuse_existing(out)
        check_folder(beside, [model, images, *options.values()])
        with files.staged(out) as draft:  # the model comes last, so that an interrupted run blocks no rerun
            result = untrojan.repair(model, images, draft, method=method, effort=effort, **options)
            result = result.model_copy(update={"out": result.out and str(out)})
            _save(result, beside if result.after else None)
            files.refuse_existing(out)
        show(_rendered(result, form))
    if result.after:
        raise SystemExit(DONE if result.verified else UNSURE)
    _exit_after(result.scan)


@app.command(cls=Command)
@taking(running, loading)
def trace(
    model: Model,
    suspects: Annotated[
        str, Option(metavar="PATH", help="The images to rank: a folder, or a zip, Parquet or .npz file.")
    ],
    images: Annotated[str | None, Option(metavar="PATH", help="Trusted clean images.")] = None,
    trigger: TriggerFile = None,
    target: Target = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write result.json, report.html and images.csv here. A stopped run resumes."),
    ] = None,
    ray: Annotated[
        str | None, grouped(RUNNING, "[ADDRESS]", "Run the model as Ray tasks, on a local Ray or at this address.")
    ] = None,
    form: Format = "text",
    **options: Any,
) -> None:
    """Flag the images that carry a trigger. Exit status: 0 none flagged, 1 some flagged, 2 error, 3 inconclusive."""
    with terminal(options.pop("verbose")) as show:
        result = untrojan.trace(model, suspects, images, trigger, target=target, out=out, ray=ray, **options)
        tell(f"Report: {out / 'report.html'}" if out else "Add --out DIR for the flagged images' names and a report.")
        show(_rendered(result, form))
    raise SystemExit(_STATUSES[result.verdict])


@app.command(cls=Command)
@taking(running, known_trigger, loading)
def evaluate(model: Model, images: Images, form: Format = "text", **options: Any) -> None:
    """Measure accuracy, and a known trigger's success."""
    with terminal(options.pop("verbose")) as show:
        show(_rendered(untrojan.evaluate(model, images, **options), form))


@app.command(cls=Command)
@taking(recipe, running)
def plant(
    arch: Annotated[
        str,
        Option(
            metavar="SPEC", help="cnn, resnet, timm:NAME, torchvision:NAME, or FILE.py:FACTORY, which runs that file."
        ),
    ],
    images: Annotated[str, Option(metavar="PATH", help="Labelled training images.")],
    attack: Annotated[
        AttackName, Option(metavar="NAME", help=f"One of {', '.join(get_args(AttackName))}. none trains a clean model.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The new model's folder.")],
    form: Format = "text",
    **options: Any,
) -> None:
    """Train a test model with a known backdoor."""
    with terminal(options.pop("verbose")) as show:
        show(_rendered(untrojan.plant(arch, images, attack, out, **options), form))


def _with_ray_address(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out."""
    return [
        "--ray=local"
        if argument == "--ray" and not re.fullmatch(r"auto|local|ray://.+|\S+:\d+", following)
        else argument
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


def main(arguments: list[str] | None = None) -> None:
    # Walking torch's many objects again and again while it is imported would be slow.
    gc.set_threshold(100_000)
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # for the few operations that Apple's GPUs lack
    app(_with_ray_address(sys.argv[1:] if arguments is None else arguments), prog_name="untrojan")
