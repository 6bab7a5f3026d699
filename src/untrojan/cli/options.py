"""Options that several commands share. Each group is written as the signature of an empty function."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from typer import Argument, Option

from untrojan.core.tasks import Task
from untrojan.lab.names import LabelMode

Model = Annotated[str, Argument(metavar="MODEL", help="A model file, a model folder or a Hugging Face name.")]
_IMAGES = Option("--images", metavar="PATH", help="Clean images: a folder, or a zip, Parquet or .npz file.")
Images = Annotated[str, _IMAGES]
_MODEL = "Loading and feeding the model"
OptionalImages = Annotated[str | None, _IMAGES]
Folder = Annotated[
    Path | None, Option("--out", metavar="DIR", help="Write result.json, report.html and triggers here.")
]
Format = Annotated[Literal["text", "json"], Option("--format", metavar="NAME", help="text or json.")]
Effort = Annotated[
    Literal["quick", "standard", "thorough"],
    Option(metavar="NAME", help="How long to search: quick, standard or thorough."),
]


RUNNING = "Running"
_TASKS = "classification, multi-label or embedding"


def grouped(panel: str, metavar: str | None, text: str, **more: Any) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=panel, **more)


_about_model, _about_trigger = partial(grouped, _MODEL), partial(grouped, "A known trigger")
_about_backdoor, _about_training = partial(grouped, "The backdoor"), partial(grouped, "Training")
TriggerFile = Annotated[str | None, _about_trigger("FILE", "Saved by scan or plant, or an RGBA PNG.")]
Target = Annotated[int | None, _about_trigger("N", "The class it forces, where the file does not say.")]


def running(
    seed: Annotated[int, grouped(RUNNING, "N", "The same seed gives the same result.")] = 0,
    device: Annotated[
        str | None, grouped(RUNNING, "NAME", "cpu, cuda, ... The default is a GPU if there is one.")
    ] = None,
    verbose: Annotated[
        bool, Option("--verbose", help="Show the log, and an error's traceback.", rich_help_panel=RUNNING)
    ] = False,
) -> None: ...


def loading(
    arch: Annotated[
        str | None, _about_model("SPEC", "timm:NAME, torchvision:NAME, or FILE.py:FACTORY, which runs that file.")
    ] = None,
    task: Annotated[Task | None, _about_model("NAME", f"What the outputs stand for: {_TASKS}.")] = None,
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
        bool,
        Option("--trust-code", help="Load files that can run code, such as pickled modules.", rich_help_panel=_MODEL),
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


def recipe(
    target: Annotated[int, _about_backdoor("N", "The class that the trigger forces.")] = 0,
    rate: Annotated[float, _about_backdoor("SHARE", "Of the images, that are poisoned.")] = 0.1,
    mode: Annotated[
        LabelMode, _about_backdoor("NAME", f"Which classes go where: {', '.join(get_args(LabelMode))}.")
    ] = "all-to-one",
    source: Annotated[int | None, _about_backdoor("N", "one-source: the class attacked.")] = None,
    patch_size: Annotated[int | None, _about_backdoor("N", "A patch's side in pixels.")] = None,
    opacity: Annotated[float | None, _about_backdoor("SHARE", "Of a patch or blend.")] = None,
    strength: Annotated[float, _about_backdoor("FACTOR", "wanet: on the published displacement.")] = 1.0,
    variant: Annotated[int, _about_backdoor("N", "Another corner, picture, frequency or number of levels.")] = 0,
    task: Annotated[Task, _about_training("NAME", f"{_TASKS}, which plants as BadEncoder does.")] = "classification",
    samples: Annotated[int | None, _about_training("N", "Images shown in training, repeats included.")] = None,
    learning_rate: Annotated[float | None, _about_training("RATE", "The peak of one cycle.")] = None,
    pretrained: Annotated[
        bool | None, _about_training(None, "The default is yes where the name has a weights tag.")
    ] = None,
    size: Annotated[int | None, _about_training("N", "Side of the images.")] = None,
    upsample: Annotated[int | None, _about_training("N", "Side that the network works at.")] = None,
    adversarial: Annotated[float, _about_training("RADIUS", "Of adversarial training, on the 0-1 scale.")] = 0.0,
    test_images: Annotated[str | None, _about_training("PATH", "Measure on these, not on a held-out tenth.")] = None,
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
