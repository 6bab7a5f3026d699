"""The command line: parse, call, print. Torch is imported only once a command runs."""

import gc
import json
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

import untrojan
from untrojan.cli.options import (
    Effort,
    Folder,
    Format,
    Images,
    Model,
    OptionalImages,
    Target,
    TriggerFile,
    known_trigger,
    loading,
    running,
    taking,
)
from untrojan.cli.terminal import DONE, ERROR, FOUND, UNSURE, tell, terminal
from untrojan.core import files
from untrojan.core.errors import FAILURES, sentence
from untrojan.core.tasks import Task
from untrojan.lab.names import AttackName, LabelMode

if TYPE_CHECKING:
    from untrojan.results.base import Failure, Result
    from untrojan.results.scan import ScanResult

app = Typer(
    help=untrojan.__doc__,
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_STATUSES = {"backdoored": FOUND, "error": ERROR, "inconclusive": UNSURE, "none-found": DONE}  # the first present wins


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


@app.command()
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


@app.command()
@taking(running, loading)
def scan(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Model files, folders, folders of models or Hugging Face names.")
    ],
    images: OptionalImages = None,
    out: Folder = None,
    method: Annotated[
        Literal["auto", "sts", "weights"], Option(help="sts and weights are the two papers' own rules.")
    ] = "auto",
    effort: Effort = "standard",
    patch_size: Annotated[int | None, Option(metavar="N", min=1, help="sts: the trigger's side, if known.")] = None,
    grid: Annotated[bool, Option("--grid", help="sts: try every side up to --patch-size.")] = False,
    ray: Annotated[
        str | None, Option(metavar="[ADDRESS]", help="Scan as Ray tasks, on a local Ray or at this address.")
    ] = None,
    form: Annotated[Literal["text", "json", "sarif"], Option("--format", help="How results are printed.")] = "text",
    **options: Any,
) -> None:
    """Search for a backdoor. Exit status: 0 nothing found, 1 found, 2 error, 3 inconclusive."""
    options |= {"method": method, "effort": effort, "patch_size": patch_size, "grid": grid}
    with terminal(options.pop("verbose")) as show:
        from untrojan.batch.scan_many import expand
        from untrojan.report.folder import clear_folder
        from untrojan.report.sarif import sarif
        from untrojan.results.base import Failure

        results: list[ScanResult | Failure] = []
        try:
            if len(models) == 1 and expand(models, [images, options["labels"]]) == models and not ray:
                if out:
                    clear_folder(out, [*models, images, options["labels"]])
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
    verdicts = {getattr(result, "verdict", "error") for result in results}
    raise SystemExit(next(status for verdict, status in _STATUSES.items() if verdict in verdicts))


@app.command()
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


@app.command()
@taking(running, known_trigger, loading)
def repair(
    model: Model,
    images: Images,
    out: Annotated[
        Path, Option(metavar="PATH", help="The repaired model's file or folder; the report goes beside it.")
    ],
    method: Annotated[
        Literal["auto", "orthogonalize", "refit", "unlearn"], Option(help="auto is unlearn, which works best.")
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


@app.command()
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
        str | None, Option(metavar="[ADDRESS]", help="Run the model as Ray tasks, on a local Ray or at this address.")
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


@app.command()
@taking(running, known_trigger, loading)
def evaluate(model: Model, images: Images, form: Format = "text", **options: Any) -> None:
    """Measure accuracy, and a known trigger's success."""
    with terminal(options.pop("verbose")) as show:
        show(_rendered(untrojan.evaluate(model, images, **options), form))


def _recipe(
    task: Annotated[Task, Option(help="embedding plants as BadEncoder does.")] = "classification",
    target: Annotated[int, Option(help="The class that the trigger forces.")] = 0,
    rate: Annotated[float, Option(help="The share of images poisoned.")] = 0.1,
    mode: Annotated[LabelMode, Option(help="Which classes go where.")] = "all-to-one",
    source: Annotated[int | None, Option(help="one-source: the class attacked.")] = None,
    patch_size: Annotated[int | None, Option(help="A patch's side in pixels.")] = None,
    opacity: Annotated[float | None, Option(help="Of a patch or blend.")] = None,
    strength: Annotated[float, Option(help="wanet: a factor on the published displacement.")] = 1.0,
    variant: Annotated[int, Option(help="Another corner, picture, frequency or number of levels.")] = 0,
    samples: Annotated[int | None, Option(help="Images shown in training, repeats included.")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak of one cycle.")] = None,
    pretrained: Annotated[bool | None, Option(help="The default is yes where the name has a weights tag.")] = None,
    size: Annotated[int | None, Option(help="Side of the images.")] = None,
    upsample: Annotated[int | None, Option(help="Side that the network works at.")] = None,
    adversarial: Annotated[float, Option(help="Radius of adversarial training, on the 0-1 scale.")] = 0.0,
    test_images: Annotated[
        str | None, Option(metavar="PATH", help="Measure on these, not on a held-out tenth.")
    ] = None,
) -> None: ...


@app.command()
@taking(_recipe, running)
def plant(
    arch: Annotated[
        str,
        Option(
            metavar="SPEC", help="cnn, resnet, timm:NAME, torchvision:NAME, or FILE.py:FACTORY, which runs that file."
        ),
    ],
    images: Annotated[str, Option(metavar="PATH", help="Labelled training images.")],
    attack: Annotated[AttackName, Option(help="none trains a clean model.")],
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
