"""The attacks and label modes, apart from their code so that the command line can list them quickly."""

from typing import Literal

AttackName = Literal[
    "none", "patch", "badnet", "blended", "wanet", "bpp", "ssba", "trojannn", "inputaware", "sig",
    "pixels", "filter", "reflection", "rotation",
]  # fmt: skip
LabelMode = Literal["all-to-one", "one-source", "all-to-all", "two-targets", "clean-label", "label-off"]
