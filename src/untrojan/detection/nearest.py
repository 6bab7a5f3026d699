"""The user's images whose embeddings lie nearest to the point that a trigger sends all images to."""

from untrojan.images.imageset import ImageSet
from untrojan.inversion.subject import Subject
from untrojan.inversion.views import View
from untrojan.models.heads import AtAPoint
from untrojan.results.scan import Finding, Neighbour

_SHOWN = 6


def with_nearest(finding: Finding, subject: Subject, images: ImageSet) -> Finding:
    if finding.mode != "collapse" or not finding.backdoor:
        return finding
    head = View.of(subject.classifier, [finding.backdoor], subject.search.pixels, subject.search.logits).classifier.head
    assert isinstance(head, AtAPoint)
    cosines, rows = (part.tolist() for part in head.cosines(subject.outputs[: len(images)]).topk(_SHOWN))
    nearest = [
        Neighbour(image=images.names[row], cosine=cosine, pixels=images.pixels[row].clone())
        for row, cosine in zip(rows, cosines, strict=True)
    ]
    return finding.model_copy(update={"nearest": nearest})
