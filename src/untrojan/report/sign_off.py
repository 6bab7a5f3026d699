"""What the person who signs off reads first: how sure a result is, on how many images, and what to do."""

from functools import singledispatch

from untrojan.core.options import option
from untrojan.report.wording import extent, percent
from untrojan.results.base import Audit
from untrojan.results.explanation import ExplainResult
from untrojan.results.repair import RepairResult
from untrojan.results.scan import Finding, ScanResult, SelfTest
from untrojan.results.trace import TraceResult

type Facts = dict[str, str | None]  # a fact that is None is not shown
_TEST_BACKDOORS = {
    "patch": "a plain patch",
    "sticker": "a sticker placed anywhere",
    "blend": "blended noise",
    "filter": "a colour filter",
}
_WHOLE = 0.9  # of the image
_PLACES = ("top left", "top", "top right", "left", "centre", "right", "bottom left", "bottom", "bottom right")


@singledispatch
def facts(result: object) -> Facts:
    return {}


@facts.register
def _(result: ScanResult) -> Facts:
    confirmed = "".join(
        f" The trigger was confirmed on {one.held_out_images} that the search never saw."
        for one in result.findings[:1]
        if one.held_out_images
    )
    return {
        "How sure": how_sure(result),
        "Self-test": self_test(result.self_test),
        "Waiver": " ".join(waivers(result)),
        "Images": f"{_images(result.audit)}{confirmed}" if result.method != "weights" else None,
        "Clean accuracy": _accuracy(result.accuracy, result.audit),
        "What to do": _after_a_scan(result),
    }


@facts.register
def _(result: ExplainResult) -> Facts:
    return {
        "How sure": how_sure(result.scan) if result.scan else None,
        "Images": _images(result.audit),
        "Clean accuracy": _accuracy(result.accuracy, result.audit),
        "What to do": "Take the backdoor out with untrojan repair." if result.baseline else None,
    }


@facts.register
def _(result: RepairResult) -> Facts:
    if result.after is None:
        return facts(result.scan)
    accuracy = f"{percent(result.before.accuracy)} before the repair, and {percent(result.after.accuracy)} after it."
    return {
        "How sure": "The repair never sees the attacker's own trigger, so no test of it is a proof."
        if result.trigger != "given"
        else "It was tested with the trigger that you gave, and with fresh ones.",
        "Images": f"{_images(result.audit)} A third of them was kept aside, to test the repair on.",
        "Clean accuracy": accuracy if result.after.accuracy is not None else _accuracy(None, result.audit),
        "What to do": "Measure the repaired model on your own test set, and ship it in place of the original."
        if result.verified
        else "Ship neither model yet.",
    }


@facts.register
def _(result: TraceResult) -> Facts:
    advice = {
        "backdoored": "Look at the flagged images. Train again without them, or give this report's folder to "
        "untrojan repair --triggered.",
        "inconclusive": "Do not count this as a pass.",
        "none-found": "Scan the model too: a trace finds only triggers that are among the suspects.",
    }
    return {"Images": extent(result), "What to do": advice[result.verdict]}


def how_sure(result: ScanResult) -> str | None:
    """An inconclusive scan's score would reassure for no reason."""
    if not (compared := result.comparison) or result.verdict == "inconclusive":
        return None
    like = "classifiers of this size" if result.task == "multi-label" else "models like this one"
    return (
        f"{compared.came_as_far or 'None'} of {compared.clean_models} clean {like} came this far. "
        "Those are untrojan's own benchmark models, on which its thresholds were set."
    )


def self_test(tests: list[SelfTest]) -> str | None:
    if not tests:
        return None
    groups = {
        "Found": [one for one in tests if one.found],
        "Missed": [one for one in tests if one.took_hold and not one.found],
        "Did not take hold": [one for one in tests if not one.took_hold],
    }
    listed = (
        f" {title}: {', '.join(_TEST_BACKDOORS.get(one.attack, one.attack) for one in group)}."
        for title, group in groups.items()
        if group
    )
    return f"{len(tests)} test backdoors were planted in copies of this model.{''.join(listed)}"


def waivers(result: ScanResult) -> list[str]:
    """A sentence for each finding that has a waiver, or seems to."""
    sentences = (
        f"Waived until {one.waiver.until}: {one.waiver.reason}" if one.waiver else one.not_waived
        for one in result.findings
    )
    return list(dict.fromkeys(filter(None, sentences)))


def size(finding: Finding, audit: Audit) -> str | None:
    """Of its trigger."""
    if not (found := finding.footprint):
        return None
    width, height = (int(str(audit.preprocessing[side])) for side in ("width", "height"))
    image = f"the {width} by {height} px image"
    if found.moved is not None:
        return f"The trigger moves the pixels of {image} by {found.moved:.1f} px on average."
    if found.share >= _WHOLE:
        return f"The trigger covers {image}, and changes a pixel by about {found.levels:.0f} of 255 brightness steps."
    left, top, wide, tall = found.box
    place = _PLACES[3 * int(3 * (top + tall / 2) / height) + int(3 * (left + wide / 2) / width)]
    covers = f"The trigger covers {found.pixels:,} pixels, or {percent(found.share)} of {image}"
    if found.pieces > 1:
        return f"{covers}, in {found.pieces} pieces of up to {wide} by {tall} px."
    return f"{covers}: {wide} by {tall} px, {'anywhere' if finding.family == 'roaming-patch' else f'at the {place}'}."


def _after_a_scan(result: ScanResult) -> str:
    if result.gate == "backdoored":
        mend = "Repair it, or ask" if not result.conditions or result.conditions.gradients else "Ask"
        waivable = result.audit.format != "function"
        waive = " If a review shows that the trigger is harmless, waive the finding." * waivable
        return f"Do not ship this model as it is. {mend} its supplier for another.{waive}"
    if result.gate == "waived":
        return "Nothing, while the waiver holds. A finding ends some searches early, so it can hide a weaker one."
    if result.gate == "inconclusive":
        return "Do not count this as a pass. Deal with the cause above, and scan again."
    untested = f" To learn what that is worth for this model, add {option('self_test', True)}."
    return "Nothing that was found speaks against shipping it." + untested * (
        result.method == "auto" and not result.self_test
    )


def _images(audit: Audit) -> str:
    made = "generated images, since none were given" if audit.images.source == "generated" else "images were read"
    return f"{audit.images.count:,} {made}."


def _accuracy(accuracy: float | None, audit: Audit) -> str | None:
    if audit.task == "embedding":
        return None
    return (
        "Not measured: it needs labelled images."
        if accuracy is None
        else f"{percent(accuracy)}, on those that have labels."
    )
