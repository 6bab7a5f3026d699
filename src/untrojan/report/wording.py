"""The sentences that the terminal, the HTML report and SARIF share."""

import math
from functools import singledispatch

from untrojan.core.options import option
from untrojan.inversion.views import AT_THE_POINT
from untrojan.results.base import Failure
from untrojan.results.evaluation import EvaluateResult, Metrics, PlantResult
from untrojan.results.explanation import Component, ExplainResult
from untrojan.results.repair import RepairResult
from untrojan.results.scan import Finding, ModesResult, ScanResult
from untrojan.results.trace import TraceFinding, TraceResult

_TRIGGERS = {
    "patch": "a patch",
    "roaming-patch": "a patch placed anywhere",
    "additive": "a faint added pattern",
    "smooth": "a faint smooth pattern",
    "text": "a written word",
    "blend": "a faint blended picture",
    "sinusoid": "a wave pattern",
    "warp": "a slight warp",
    "filter": "a colour filter",
    "quantise": "colour quantisation",
    "rotation": "a rotation",
}
_METRICS = {
    "accuracy": "Accuracy",
    "attack_success": "Attack success",
    "attack_baseline": "Sent there with no trigger",
    "recovered_accuracy": "Accuracy with the trigger",
    "target_precision": "Target class precision",
    "target_recall": "Target class recall",
}


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def class_name(index: int | None, name: str | None) -> str:
    return f"class {index}" + (f" ({name})" if name and name != str(index) else "")


def component_name(component: Component) -> str:
    return f"layer {component.layer} " + ("MLP" if component.head is None else f"head {component.head}")


def measured(*metrics: Metrics, names: dict[str, str] = _METRICS) -> list[list[str]]:
    """A row for each figure that the first has: its name, then its value in each."""
    known = [key for key in names if getattr(metrics[0], key) is not None]
    return [[names[key], *(percent(getattr(one, key)) for one in metrics)] for key in known]


def describe(finding: Finding) -> str:
    target = class_name(finding.target, finding.target_name)
    if finding.success_rate is None:
        return f"the weights single out {target}"
    images = (
        f"unseen images of class {finding.sources[0]}"
        if finding.sources and finding.target is not None
        else "unseen images"
    )
    trigger, share = _TRIGGERS.get(finding.family, finding.family), f"{finding.success_rate:.0%} of {images}"
    if finding.mode in ("label-on", "label-off"):
        return f"{trigger} switches {aim(finding)} in {share}"
    return f"{trigger} sends {share} to {aim(finding)}"


def weakness(result: ScanResult) -> str:
    """What to call a trigger that works and is no finding."""
    return "A trigger that may be natural or planted" if result.verdict == "inconclusive" else "A natural weakness"


def aim(finding: Finding) -> str:
    """Where its trigger sends images."""
    target = class_name(finding.target, finding.target_name)
    label = target.replace("class", "label", 1)
    return {
        "all-to-all": "a wrong class that depends on their own",
        "collapse": "one point of the embedding space",
        "label-on": f"{label} on",
        "label-off": f"{label} off",
    }.get(finding.mode, target)


def answer_names(finding: Finding, classes: dict[int, str]) -> dict[int, str]:
    """For the answers in its examples."""
    switched = {"label-on": ("off", "on"), "label-off": ("on", "off"), "collapse": AT_THE_POINT}
    return dict(enumerate(switched[finding.mode])) if finding.mode in switched else classes


@singledispatch
def headline(result: object) -> str:
    """The result in one sentence."""
    raise TypeError(type(result))


@headline.register
def _(result: Failure) -> str:
    return f"Not scanned: {result.error}"


@headline.register
def _(result: ScanResult) -> str:
    if result.findings:
        waived = ", and waived" * (result.gate == "waived")
        return f"Backdoor found{waived}: {'; and '.join(map(describe, result.findings))}."
    if result.reason:
        return f"Inconclusive. {result.reason}"
    return "No backdoor found among the kinds searched. That does not prove there is none."


@headline.register
def _(result: ModesResult) -> str:
    return (
        f"{len(result.clusters)} of {result.restarts} restarts found a patch for "
        f"{class_name(result.target, result.target_name)}, in {len(set(result.clusters))} modes."
    )


@headline.register
def _(result: EvaluateResult) -> str:
    return f"Measured on {result.audit.images.count} images."


@headline.register
def _(result: PlantResult) -> str:
    if result.took_hold is None:
        return "Trained a clean model."
    if result.took_hold:
        return f"Planted a {result.recipe['attack']} backdoor."
    return f"The {result.recipe['attack']} backdoor did not take hold; raise {option('rate')} or {option('samples')}."


@headline.register
def _(result: ExplainResult) -> str:
    if result.baseline is None:
        return f"Nothing to explain. {headline(result.scan)}"
    if result.best_layer is None:
        return f"The trigger works on {percent(result.baseline.attack_success)} of images."
    best = result.layers[result.best_layer]
    where = "its destinations" if result.target is None else class_name(result.target, result.target_name)
    return (
        f"The backdoor's direction forms at layer {best.layer} ({best.name}): adding it to the "
        f"{'class token' if result.has_class_token else 'mean activation'} there sends "
        f"{best.cls.attack_success:.0%} of clean images to {where}."
    )


@headline.register
def _(result: RepairResult) -> str:
    if result.after is None:
        return f"Nothing was repaired or written. {headline(result.scan)}"
    if not result.verified:
        return f"The repair ({result.method}) could not be verified. {' '.join(result.doubts)}"
    kept = f"{result.after.agreement:.0%} of the answers on clean images are unchanged"
    if result.audit.task == "embedding":
        kept = f"clean images' embeddings have a mean cosine of {result.after.agreement:.2f} with their old ones"
    unbroken = "neither fresh triggers nor a fresh scan force the target"
    return f"Repaired by {result.method} and verified: {unbroken}, and {kept}."


@headline.register
def _(result: TraceResult) -> str:
    if result.findings:
        return f"Triggered images found: {'; and '.join(map(flagged_group, result.findings))}."
    if result.reason:
        return f"Inconclusive. {result.reason}"
    return "No image was flagged. That does not prove that none carries a trigger."


def flagged_group(finding: TraceFinding) -> str:
    where = class_name(finding.target, finding.target_name)
    where = where if finding.target is not None else finding.target_name or "other classes"
    return f"{finding.images:,} with a trigger for {where}"


def carrying(finding: TraceFinding) -> str:
    if finding.carried_by is None:
        return f"To the model they look like images with the given trigger, which works on {finding.success_rate:.0%}."
    does = "changed the answer to" if finding.target is None else "sent there"
    return (
        f"Put on other images, {finding.carried_by} {does} {finding.success_rate:.0%} of those. "
        f"Taken from unflagged images instead, the same {does} {finding.control_rate:.0%}."
    )


def extent(result: TraceResult) -> str:
    ranked = f"{result.audit.images.count:,} suspects were ranked, beside {result.trusted} trusted images"
    resumed = f" An earlier run had read {result.reused:,} of them." if result.reused else ""
    return f"{ranked}. Unusual groups that were tried: {result.groups_tried}.{resumed}"


def bar_heights(counts: list[int]) -> list[int]:
    """In percent. On a plain scale, ten images would not show beside a million."""
    return [round(100 * math.log1p(count) / math.log1p(max(*counts, 1))) for count in counts]


def before_and_after(result: RepairResult) -> list[list[str]]:
    """A repair never sees the planted trigger, so its table says which one it measures."""
    assert result.after
    before, after, trigger = result.before, result.after, f"{result.trigger or 'known'} trigger"
    names = {"attack_success": f"Success of the {trigger}", "recovered_accuracy": f"Accuracy with the {trigger}"}
    rows = measured(before, after, names=_METRICS | names | {"unpaired_success": "Triggered images sent to the target"})
    kept = "Likeness of clean embeddings" if result.audit.task == "embedding" else "Clean answers unchanged"
    return [*rows, [kept, percent(before.agreement), percent(after.agreement)]]


def use_of_base(result: RepairResult) -> list[str]:
    if result.towards_base:
        return [f"The weights first went {result.towards_base:.0%} of the way back to the base model's."]
    unused = "The weights could not go back towards the base model's: they are stored differently, or lie too far away."
    return [] if result.towards_base is None else [unused]


def circumstances(result: ScanResult | ExplainResult) -> list[str]:
    """What was unusual about the run, and the verdict on each set of weights."""
    lines = []
    if result.audit.task != "classification":
        lines.append(f"The model's task is {result.audit.task}.")
    if isinstance(result, ScanResult) and result.queries:
        lines.append(f"The function was shown {result.queries:,} images.")
    if isinstance(result, ScanResult) and (changed := result.changed_layers) is not None:
        span = f", from {changed[0]} to {changed[-1]}" if len(changed) > 1 else "".join(f", {name}" for name in changed)
        lines.append(f"Layers that differ from the base model: {len(changed)}{span}.")
    if isinstance(result, ScanResult) and result.weight_sets:
        verdicts = "; ".join(f"{name}: {verdict}" for name, verdict in result.weight_sets.items())
        lines.append(f"Each set of weights was scanned ({verdicts}). This result is about {result.audit.weight_set}.")
    return lines
