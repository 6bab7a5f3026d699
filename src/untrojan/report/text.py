"""Results for the terminal."""

from collections.abc import Iterator

from untrojan.core.errors import printable
from untrojan.report import sign_off, wording
from untrojan.report.commands import next_commands
from untrojan.report.wording import component_name, headline, measured
from untrojan.results.base import Failure, Result
from untrojan.results.evaluation import Metrics
from untrojan.results.explanation import ExplainResult
from untrojan.results.repair import RepairResult
from untrojan.results.scan import ScanResult
from untrojan.results.trace import TraceResult


def summary(result: Result | Failure, brief: bool = False) -> str:
    lines = [f"{result.model}: {headline(result)}"]
    if isinstance(result, ScanResult) and result.reused:
        lines.append("  Reused from the earlier run: nothing that decides the result has changed.")
    if isinstance(result, Result):
        details = [
            *(_in_brief(result) if brief and isinstance(result, ScanResult) else _details(result)),
            *(f"Note: {note}" for note in result.notes),
        ]
        lines += (f"  {line}" for line in details)
    return "\n".join(map(printable, lines))


def _in_brief(result: ScanResult | ExplainResult) -> Iterator[str]:
    """The accuracy shows whether the model was fed rightly."""
    if isinstance(result, ScanResult):
        yield from filter(None, [*sign_off.waivers(result), sign_off.self_test(result.self_test)])
    if result.accuracy is not None:
        yield f"Accuracy on the labelled images: {wording.percent(result.accuracy)}."
    yield from wording.circumstances(result)


def _details(result: Result) -> Iterator[str]:
    if isinstance(result, ScanResult):
        for finding in result.findings:
            yield from filter(None, [sign_off.size(finding, result.audit), finding.evidence])
        yield from filter(None, [sign_off.how_sure(result)])
        yield from (f"{wording.weakness(result)}: {wording.describe(one)}." for one in result.weaknesses)
        yield from result.caveats
        if result.entropy is not None:
            yield f"Entropy {result.entropy:.4f} bits, threshold {result.threshold:.4f}."
        if result.not_searched and not result.findings:
            yield f"Not searched: {'; '.join(result.not_searched)}."
        yield from _in_brief(result)
        yield f"Score {result.score:.2f} (the threshold is 0.5), in {result.seconds:.1f} s."
        yield from (f"Next: {command}" for command in next_commands(result) if result.gate == "backdoored")
    elif isinstance(result, ExplainResult) and result.layers:
        yield from _in_brief(result)
        yield "Attack success with the direction added / accuracy with it subtracted:"
        yield f"{'layer':>5}  {'class token' if result.has_class_token else 'mean':>15}  {'all tokens':>15}"
        for layer in result.layers:
            cells = (f"{one.attack_success:6.0%} / {one.recovered_accuracy:6.0%}" for one in (layer.cls, layer.all))
            yield f"{layer.layer:>5}  {'  '.join(cells)}{'  <- chosen' * (layer.layer == result.best_layer)}"
        if result.circuit:
            writers = (f"{component_name(one)} ({one.share:.0%})" for one in result.circuit[:3])
            yield f"Written mostly by {', '.join(writers)}."
    elif isinstance(result, RepairResult) and result.after:
        yield from (f"{name:<36}{before:>7} -> {after}" for name, before, after in wording.before_and_after(result))
        yield from wording.use_of_base(result)
        yield from (f"To try: {step}" for step in result.advice)
        if result.out:
            yield f"Written to {result.out}."
    elif isinstance(result, ExplainResult | RepairResult) and result.scan:
        yield from _in_brief(result.scan)
    elif isinstance(result, TraceResult):
        yield from map(wording.carrying, result.findings)
        yield wording.extent(result)
    elif isinstance(result, Metrics):
        yield from (f"{name:<28}{value:>7}" for name, value in measured(result))
