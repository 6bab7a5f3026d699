"""Which modules are a transformer's blocks, and which parameters write to its residual stream."""

from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Layout:
    library: str
    roots: tuple[str, ...]  # class of the module that the paths below start from
    blocks: tuple[str, ...]  # class of a block; the next five paths start from one
    attention_out: str
    mlp_out: str
    heads: str
    patches: str
    attention_hook: str | None = None  # for a projection that is used without being called
    scales: tuple[str, ...] = ()  # LayerScale after attention and after the MLP
    tokens: tuple[str, ...] = ()  # the class token first
    entry_norms: tuple[str, ...] = ()  # between the embedding and the first block
    merge: str | None = None  # name of the layers that start each later stage
    returns_attention: bool = False  # a block returns its attention weights beside its output


LAYOUTS = (
    Layout(
        "timm", ("VisionTransformer",), ("Block", "LayerScaleBlock"), "attn.proj", "mlp.fc2", "attn.num_heads",
        "patch_embed.proj",
        scales=("ls1.gamma", "ls2.gamma"),
        tokens=("cls_token", "dist_token", "reg_token", "pos_embed"),
        entry_norms=("norm_pre",),
    ),
    Layout(
        "timm", ("SwinTransformer",), ("SwinTransformerBlock",), "attn.proj", "mlp.fc2", "attn.num_heads",
        "patch_embed.proj",
        entry_norms=("patch_embed.norm",),
        merge="reduction",
    ),
    Layout(
        "transformers", ("ViTModel", "DeiTModel"), ("ViTLayer", "DeiTLayer"), "attention.o_proj", "mlp.fc2",
        "attention.num_attention_heads", "embeddings.patch_embeddings.projection",
        tokens=("embeddings.cls_token", "embeddings.distillation_token", "embeddings.position_embeddings"),
    ),
    Layout(
        "transformers", ("SwinModel",), ("SwinLayer",), "attention.o_proj", "mlp.fc2",
        "attention.num_attention_heads", "embeddings.patch_embeddings.projection",
        entry_norms=("embeddings.norm",),
        merge="reduction",
        returns_attention=True,
    ),
    Layout(
        "torchvision", ("VisionTransformer",), ("EncoderBlock",), "self_attention.out_proj", "mlp.3", "num_heads",
        "conv_proj",
        attention_hook="self_attention",
        tokens=("class_token", "encoder.pos_embedding"),
    ),
    Layout(
        "torchvision", ("SwinTransformer",), ("SwinTransformerBlock",), "attn.proj", "mlp.3", "attn.num_heads",
        "features.0.0",
        attention_hook="attn",
        entry_norms=("features.0.2",),
        merge="reduction",
    ),
)  # fmt: skip


def at(module: nn.Module, path: str) -> Any:
    """What is at a dotted path, or None where this model lacks it."""
    found: Any = module
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


@dataclass(frozen=True)
class Block:
    module: nn.Module
    attention_out: nn.Linear
    attention_hook: nn.Module
    mlp_out: nn.Linear
    heads: int
    scales: tuple[nn.Parameter | None, nn.Parameter | None]

    @property
    def width(self) -> int:
        return self.mlp_out.out_features


@dataclass(frozen=True)
class Transformer:
    layout: Layout
    root: nn.Module
    blocks: list[Block]

    @property
    def has_class_token(self) -> bool:
        """One that the head reads, that is."""
        pooled = getattr(self.root, "global_pool", "token") != "token"
        return bool(self.layout.tokens) and at(self.root, self.layout.tokens[0]) is not None and not pooled


def find_transformer(model: nn.Module) -> Transformer | None:
    """The first ViT, DeiT or Swin inside `model`, however it is wrapped."""
    for root in model.modules():
        kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(root).__mro__}
        for layout in LAYOUTS:
            if any((layout.library, name) in kinds for name in layout.roots):
                blocks = [_block(layout, module) for module in root.modules() if type(module).__name__ in layout.blocks]
                if blocks and all(
                    isinstance(part, nn.Linear) for one in blocks for part in (one.attention_out, one.mlp_out)
                ):
                    return Transformer(layout, root, blocks)
    return None


def _block(layout: Layout, module: nn.Module) -> Block:
    after_attention, after_mlp = [at(module, path) for path in layout.scales] or (None, None)
    return Block(
        module,
        at(module, layout.attention_out),
        at(module, layout.attention_hook or layout.attention_out),
        at(module, layout.mlp_out),
        at(module, layout.heads),
        (after_attention, after_mlp),
    )
