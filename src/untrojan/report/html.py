"""Results as one HTML file that works offline."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import escape

from untrojan.core.version import __version__
from untrojan.report import pictures, sign_off, wording
from untrojan.report.commands import next_commands
from untrojan.results.base import Failure, Result
from untrojan.results.measurement import plain_unit
from untrojan.results.scan import ScanResult


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("untrojan.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.globals |= {
        "wording": wording,
        "next_commands": next_commands,
        "pictures": pictures,
        "plain_unit": plain_unit,
        "sign_off": sign_off,
        "version": __version__,
        "figures": lambda: import_module(
            "untrojan.report.figures"
        ),  # Matplotlib is slow to import, and most scans need none
    }
    return templates


def page(result: Result) -> str:
    return _templates().select_template([f"{result.command}.html", "measured.html"]).render(result=result)


def embedded(result: Result) -> str:
    """For a notebook, whose styles the page must not touch."""
    return f'<iframe sandbox srcdoc="{escape(page(result))}" style="width:100%;height:720px;border:0"></iframe>'


def index_page(rows: Sequence[tuple[ScanResult | Failure, str]]) -> str:
    """Each result with the name of its folder, highest score first and failures last."""
    ordered = sorted(rows, key=lambda row: -row[0].score if isinstance(row[0], ScanResult) else 1)
    return _templates().get_template("index.html").render(rows=ordered)
