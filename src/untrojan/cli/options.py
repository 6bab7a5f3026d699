"""Options that several commands share. Each group is written as the signature of an empty function."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from untrojan.core.tasks import Task

Model = Annotated[str, Argument(metavar="MODEL", help="A model file, a model folder or a Hugging Face name.")]
_IMAGES = Option("--images", metavar="PATH", help="Clean images: a folder, or a zip, Parquet or .npz file.")
Images = Annotated[str, _IMAGES]
_MODEL = "What the model does not say about itself"
OptionalImages = Annotated[str | None, _IMAGES]
Folder = Annotated[
    Path | None, Option("--out", metavar="DIR", help="Write result.json, report.html and triggers here.")
]
Format = Annotated[Literal["text", "json"], Option("--format", help="How the result is printed.")]
Effort = Annotated[Literal["quick", "standard", "thorough"], Option(help="How long the scan searches.")]


def _about_model(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=_MODEL)


def _about_trigger(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="A known trigger")


TriggerFile = Annotated[str | None, _about_trigger("FILE", "Saved by scan or plant, or an RGBA PNG.")]
Target = Annotated[int | None, _about_trigger("N", "The class it forces, where the file does not say.")]


def running(
    seed: Annotated[int, Option(help="The same seed gives the same result.")] = 0,
    device: Annotated[
        str | None, Option(metavar="NAME", help="cpu, cuda, ... The default is a GPU if there is one.")
    ] = None,
    verbose: Annotated[bool, Option("--verbose", help="Show the log, and an error's traceback.")] = False,
) -> None: ...


def loading(
    arch: Annotated[
        str | None, _about_model("SPEC", "timm:NAME, torchvision:NAME, or FILE.py:FACTORY, which runs that file.")
    ] = None,
    task: Annotated[
        Task | None, Option(help="What the outputs stand for, where the files do not show it.", rich_help_panel=_MODEL)
    ] = None,
    mean: Annotated[str | None, _about_model("M[,M,M]", "Subtracted from pixels on the 0-1 scale.")] = None,
    std: Annotated[str | None, _about_model("S[,S,S]", "Pixels are then divided by this.")] = None,
    size: Annotated[str | None, _about_model("N|HxW", "The size of the model's input.")] = None,
    channels: Annotated[int | None, _about_model("1|3", "Grey or RGB input.")] = None,
    labels: Annotated[
        str | None, _about_model("FILE", "Class names: one a line, a table or JSON. CLIP gets them as prompts.")
    ] = None,
    bgr: Annotated[
        bool | None,
        Option(
            "--bgr/--rgb", help="The order of the channels. --mean and --std stay in RGB order.", rich_help_panel=_MODEL
        ),
    ] = None,
    output: Annotated[
        str | None, _about_model("NAME", "Which output holds the class scores, by name or position.")
    ] = None,
    weights: Annotated[str | None, _about_model("NAME", "One of several sets of weights; a scan judges all.")] = None,
    base: Annotated[str | None, _about_model("MODEL", "The trusted model that this one was fine-tuned from.")] = None,
    trust_code: Annotated[
        bool, Option("--trust-code", help="Load files that can run code, such as pickled modules.")
    ] = False,
) -> None: ...


def known_trigger(
    trigger: TriggerFile = None,
    triggered: Annotated[
        str | None,
        _about_trigger(
            "PATH", "Triggered copies of --images, with the same names. repair takes any, or a trace's folder."
        ),
    ] = None,
    target: Target = None,
) -> None: ...


def taking(*groups: Callable[..., None]) -> Callable[[Any], Any]:
    """Give a command these groups of options, which arrive in its **options."""

    def extend(command: Any) -> Any:
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for function in (command, *groups)
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return extend
