"""The papers' plots. Each comes with a sentence on what it shows for this model."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure

from untrojan.report.wording import percent
from untrojan.results.explanation import AdversarialRun, ExplainResult
from untrojan.results.scan import WEIGHTS_FALSE_ALARMS, Z_THRESHOLD, Modes, ZScores

RED, BLUE = "#b42318", "#175cd3"


@dataclass(frozen=True)
class Plot:
    title: str
    sentence: str
    png: bytes


def canvas(columns: int = 1, rows: int = 1, size: tuple[float, float] = (4.2, 2.8)) -> tuple[Figure, Any]:
    figure = Figure((size[0] * columns, size[1] * rows), dpi=130, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False).ravel()
    for one in axes:
        one.spines[["top", "right"]].set_visible(False)
    return figure, axes


def rendered(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def _plot(title: str, sentence: str, figure: Figure) -> Plot:
    return Plot(title, sentence, rendered(figure))


def explanation_plots(result: ExplainResult) -> Iterator[Plot]:
    if result.best_layer is None:
        return
    yield _steering(result, result.best_layer)
    if result.projection is not None:
        yield _activations(result.projection, result.best_layer)
    if result.from_clean and result.from_triggered and result.from_clean.cosines is not None:
        yield cosines_plot(result.from_clean, result.from_triggered, result.best_layer)
    if result.z_scores:
        yield z_plot(result.z_scores)


def _steering(result: ExplainResult, best: int) -> Plot:
    figure, axes = canvas(2)
    titles = {
        "attack_success": "Added to clean images: attack success",
        "recovered_accuracy": "Subtracted from triggered: accuracy",
    }
    for panel, (key, title) in zip(axes, titles.items(), strict=True):
        for scope, label, colour in (
            ("cls", "class token" if result.has_class_token else "mean", RED),
            ("all", "all tokens", BLUE),
        ):
            panel.plot(
                [getattr(getattr(layer, scope), key) for layer in result.layers], "o-", color=colour, label=label, ms=4
            )
        panel.axvline(best, color="grey", linestyle=":")
        panel.set(xlabel="layer", ylim=(-0.03, 1.03))
        panel.set_title(title, fontsize=10)
    axes[0].legend(frameon=False)
    adding = max(result.layers, key=lambda layer: layer.cls.attack_success)
    subtracting = max(result.layers, key=lambda layer: layer.all.recovered_accuracy)
    sentence = (
        f"Steering gains most at layer {best}. "
        f"One vector sends up to {adding.cls.attack_success:.0%} of clean images to the "
        f"target (layer {adding.layer}); subtracting the shift from all tokens gives up to "
        f"{subtracting.all.recovered_accuracy:.0%} of triggered images their class back (layer {subtracting.layer})."
    )
    return _plot("Steering", sentence, figure)


def _activations(points: torch.Tensor, layer: int) -> Plot:
    figure, (panel,) = canvas()
    for cloud, label, colour in zip(points, ("clean", "triggered"), (BLUE, RED), strict=True):
        panel.scatter(*cloud.T, s=9, color=colour, label=label, alpha=0.6, linewidths=0)
    panel.set(xlabel="first component", ylabel="second component")
    panel.legend(frameon=False)
    nearest = torch.cdist(points, points.mean(1).expand(2, -1, -1)).argmin(2)
    apart = (nearest == torch.arange(2)[:, None]).float().mean()
    sentence = (
        f"At layer {layer}, {apart:.0%} of the images lie nearer the centre of their own group, "
        "clean or triggered, than the other's."
    )
    return _plot("Clean and triggered activations", sentence, figure)


def cosines_plot(from_clean: AdversarialRun, from_triggered: AdversarialRun, layer: int) -> Plot:
    figure, axes = canvas(2)
    cases = (
        (from_clean, "From clean images", "reach the target"),
        (from_triggered, "From triggered images", "regain their class"),
    )
    sentences = []
    for panel, (run, title, outcome) in zip(axes, cases, strict=True):
        assert run.cosines is not None and run.of_interest is not None
        layers = torch.arange(run.cosines.shape[1])
        for rows, label, colour, offset in (
            (run.of_interest, outcome, RED, 0.18),
            (~run.of_interest, "others", BLUE, -0.18),
        ):
            if rows.any():
                style = {"patch_artist": True, "boxprops": {"facecolor": colour}, "medianprops": {"color": "white"}}
                panel.boxplot(
                    run.cosines[rows].numpy(),
                    positions=layers + offset,
                    widths=0.3,
                    showfliers=False,
                    manage_ticks=False,
                    label=label,
                    **style,
                )
        panel.set(xlabel="layer", ylabel="cosine to the direction", ylim=(-1.03, 1.03))
        panel.set_title(title, fontsize=10)
        panel.legend(frameon=False, fontsize=8)
        steps = (
            ""
            if run.mean_steps_to_flip is None
            else f", an answer changes after {run.mean_steps_to_flip:.1f} steps on average,"
        )
        sentences.append(
            f"{title}, {percent(run.to_class_of_interest)} {outcome} within {run.steps} PGD steps{steps} and the mean "
            f"cosine at layer {layer} is {fmean(run.cosines[:, layer].tolist()):.2f}."
        )
    return _plot("Adversarial examples", " ".join(sentences), figure)


def z_plot(grid: ZScores) -> Plot:
    figure, (panel,) = canvas(size=(4.6, 3.4))
    z = torch.tensor(grid.z)
    figure.colorbar(panel.imshow(z, cmap="Reds", vmin=0, vmax=2 * Z_THRESHOLD, aspect="auto"), label="Z", extend="max")
    fired = (z > Z_THRESHOLD).nonzero().tolist()
    for row, column in fired:
        panel.text(column, row, str(grid.top_class[row][column]), ha="center", va="center", color="white", fontsize=7)
    panel.set_xticks(range(z.shape[1]), [f"{threshold:g}" for threshold in grid.thresholds])
    panel.set_yticks(range(len(z)), [str(row + 1) for row in range(len(z))])
    panel.set(xlabel="threshold", ylabel="first layers counted")
    sentence = f"{len(fired)} of {z.numel()} cells exceed {Z_THRESHOLD:g}; each shows the class it singles out. "
    sentence += WEIGHTS_FALSE_ALARMS
    return _plot("Weight Z-score", sentence, figure)


def modes_plot(modes: Modes) -> Plot:
    figure, (panel,) = canvas()
    panel.scatter(*zip(*modes.coordinates, strict=True), c=modes.clusters, cmap="tab10", vmin=0, vmax=9, s=22)
    panel.set(xlabel="first component", ylabel="second component")
    sentence = f"{len(modes.clusters)} of {modes.restarts} restarts gave a working patch; "
    sentence += f"k-means finds {len(set(modes.clusters))} modes."
    if modes.nearest is not None:
        panel.scatter(
            *modes.coordinates[modes.nearest], marker="*", s=160, color="black", label="nearest to the known trigger"
        )
        panel.legend(frameon=False, fontsize=8)
        sentence += f" The nearest to the known trigger has an RMSE of {modes.nearest_rmse:.2f}."
    return _plot("Trigger modes", sentence, figure)
