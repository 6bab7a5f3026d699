"""transformers' models with no classifier head: backbones, and the two towers of CLIP and SigLIP."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.core.errors import UntrojanError, require
from untrojan.core.options import option

TWO_TOWERS = ("clip", "siglip")
TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt", "spiece.model",
)  # fmt: skip
PROMPT = "This is a photo of {}."  # as in transformers' zero-shot pipeline
_PROMPTS_AT_ONCE, _SIGLIP_TOKENS = 256, 64


class Encoder(nn.Module):
    """Gives the one output of a transformers model that its users take."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model, model.config

    def save_pretrained(self, path: Path) -> None:
        self.model.save_pretrained(path)


class ClassToken(Encoder):
    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).last_hidden_state[:, 0]


class ImageTower(Encoder):
    def forward(self, images: Tensor) -> Tensor:
        return self.model.get_image_features(pixel_values=images).pooler_output


class ZeroShot(ImageTower):
    """Scores an image against a prompt for each label."""

    def __init__(self, model: Any, folder: Path, labels: Sequence[str]) -> None:
        super().__init__(model)
        if len(set(labels)) < 2:
            raise UntrojanError(f"A zero-shot classifier needs two different {option('labels')} or more.")
        if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "spiece.model")):
            raise UntrojanError(
                f"{folder} holds no tokenizer to read the {option('labels')} with; copy the whole model."
            )
        loader = require("transformers", "transformers").AutoTokenizer
        tokenizer = loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        longest = model.config.text_config.max_position_embeddings
        padded = {"padding": "max_length", "max_length": min(_SIGLIP_TOKENS, longest)}
        padded = padded if model.config.model_type == "siglip" else {"padding": True, "max_length": longest}
        tokens = tokenizer([PROMPT.format(one) for one in labels], return_tensors="pt", truncation=True, **padded)
        starts = range(0, len(labels), _PROMPTS_AT_ONCE)
        with torch.no_grad():
            parts = ({key: one[start : start + _PROMPTS_AT_ONCE] for key, one in tokens.items()} for start in starts)
            texts = torch.cat([model.get_text_features(**part).pooler_output for part in parts])
        self.texts = nn.Buffer(F.normalize(texts) * math.exp(model.logit_scale.item()), persistent=False)
        self.offset = model.logit_bias.item() if hasattr(model, "logit_bias") else 0.0

    def forward(self, images: Tensor) -> Tensor:
        embeddings = super().forward(images)
        with torch.autocast(images.device.type, enabled=False):  # the scale would magnify the rounding
            return F.normalize(embeddings.float()) @ self.texts.T + self.offset
