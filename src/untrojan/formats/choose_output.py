"""Which of a network's outputs holds the class scores."""

import torch
from torch import Tensor, nn

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.formats.loaded import refuse_kind
from untrojan.models.outputs import Calls, named_outputs, score_tables

DENSE = ("linear", "addmm", "matmul", "__matmul__")
EMBEDDINGS = ("image_embeds", "pooler_output")  # transformers' names


def choose_output(network: nn.Module, sample: Tensor, wanted: str | int | None) -> tuple[str, list[str]]:
    """Its name, with a note where there was a choice."""
    with torch.enable_grad(), Calls(DENSE) as dense:
        output = network(sample.clone().requires_grad_())
    names, tables = list(named_outputs(output)), score_tables(output, len(sample))
    listed = ", ".join(f"{name} ({table[0].numel()} wide)" for name, table in tables.items())
    if wanted is not None:
        name = (
            names[int(wanted)]
            if str(wanted) not in names and str(wanted) in map(str, range(len(names)))
            else str(wanted)
        )
        if name not in tables:
            raise UntrojanError(f"{option('output', wanted)} holds no class scores; choose one of {listed}.")
        return name, []
    if not tables:
        raise refuse_kind("The model", "a detector, a segmenter or another model with no row of scores for each image")
    if usual := [name for name in tables if len(tables) == 1] or [
        name for name in ("logits", *EMBEDDINGS) if name in tables
    ]:
        return usual[0], []
    choices = _underived(tables)
    if len(choices) > 1:
        choices = _from_a_last_dense_layer(choices, [result for _, result in dense.seen])
    if len(choices) != 1:
        raise UntrojanError(f"It is unclear which output holds the class scores: {listed}; add {option('output')}.")
    (name,) = choices
    return name, [f"Of the model's outputs, {listed}, the class scores were taken to be {name}."]


def _same(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and torch.allclose(
        first.flatten().float(), second.flatten().float(), atol=1e-5
    )


def _squashed(scores: Tensor) -> list[Tensor]:
    rows = scores.detach().reshape(len(scores), -1)
    return [rows, rows.softmax(1), rows.log_softmax(1), rows.sigmoid()]


def _underived(tables: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without the outputs that are another's probabilities, or its top few."""

    def follows(table: Tensor, source: Tensor) -> bool:
        width = table[0].numel()
        views = _squashed(source)
        return any(_same(table, one) for one in [*views, *(view.sort(1, True).values[:, :width] for view in views)])

    kept = dict(tables)
    for name in reversed(tables):
        if any(follows(tables[name], source) for other, source in kept.items() if other != name):
            del kept[name]
    return kept


def _from_a_last_dense_layer(tables: dict[str, Tensor], dense: list[Tensor]) -> dict[str, Tensor]:
    """Features come from no dense layer, or from one that feeds another."""

    def feeds(result: Tensor, later: Tensor) -> bool:
        linked = result.requires_grad and later.requires_grad
        return linked and torch.autograd.grad(later.sum(), result, retain_graph=True, allow_unused=True)[0] is not None

    def is_head(table: Tensor) -> bool:
        made = [at for at, one in enumerate(dense) if one.ndim and any(_same(table, view) for view in _squashed(one))]
        return bool(made) and not any(feeds(dense[made[-1]], later) for later in dense[made[-1] + 1 :])

    return {name: table for name, table in tables.items() if is_head(table)}
