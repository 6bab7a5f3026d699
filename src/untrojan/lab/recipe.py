"""Everything that decides what `plant` trains."""

from pydantic import BaseModel, ConfigDict, Field

from untrojan.core.tasks import Task
from untrojan.lab.names import AttackName, LabelMode


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    arch: str
    attack: AttackName
    task: Task = "classification"
    mode: LabelMode = "all-to-one"
    target: int = Field(0, ge=0)
    source: int | None = Field(None, ge=0)
    rate: float = Field(0.1, gt=0, le=1)
    patch_size: int | None = Field(None, ge=1)
    opacity: float | None = Field(None, gt=0, le=1)
    strength: float = Field(1, gt=0)
    variant: int = Field(0, ge=-5)
    samples: int | None = Field(None, ge=1)
    learning_rate: float | None = Field(None, gt=0)
    pretrained: bool | None = None
    size: int | None = Field(None, ge=4)
    upsample: int | None = Field(None, ge=4)
    adversarial: float = Field(0, ge=0, le=1)
    seed: int = 0
