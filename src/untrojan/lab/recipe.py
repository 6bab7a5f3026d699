"""Everything that decides what `plant` trains."""

from pydantic import BaseModel, ConfigDict, Field

from untrojan.lab.names import AttackName, LabelMode


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    arch: str
    attack: AttackName
    mode: LabelMode = "all-to-one"
    target: int = Field(0, ge=0)
    source: int | None = Field(None, ge=0, description="one-source: the class attacked; default target + 1")
    rate: float = Field(0.1, gt=0, le=1, description="share poisoned, of the class where only one class is")
    patch_size: int | None = Field(None, ge=1)
    opacity: float | None = Field(None, gt=0, le=1)
    strength: float = Field(1, gt=0, description="wanet: factor on the published displacement")
    variant: int = Field(0, ge=-5, description="other corners, pictures, frequencies or levels; 0 is the published one")
    samples: int | None = Field(None, ge=1, description="images shown in training, repeats included")
    learning_rate: float | None = Field(None, gt=0)
    pretrained: bool | None = Field(None, description="default: whether the architecture's name has a weights tag")
    size: int | None = Field(None, ge=4, description="side of the images, where triggers are applied")
    upsample: int | None = Field(None, ge=4, description="side that the network works at")
    adversarial: float = Field(0, ge=0, le=1, description="radius of adversarial training, on the 0-1 scale")
    seed: int = 0
