"""A trigger as the user gives it."""

import os
from pathlib import Path

from untrojan.core.files import PathLike
from untrojan.triggers import Backdoor, Trigger
from untrojan.triggers.storage import load_backdoor

type TriggerLike = Backdoor | Trigger | PathLike


def given_backdoor(trigger: TriggerLike, shape: tuple[int, int, int]) -> Backdoor:
    if isinstance(trigger, str | os.PathLike):
        return load_backdoor(Path(trigger), shape)
    return trigger if isinstance(trigger, Backdoor) else Backdoor(trigger, None)
