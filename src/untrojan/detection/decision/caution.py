"""Further evidence asked of a scan on poor images."""

from untrojan.results.base import Record
from untrojan.results.measurement import Conditions


class Caution(Record):
    most: float
    few_images: int
    on_few: float
    lopsided: float  # share of the images in one class, beyond an even one
    even: float  # crowding that a balanced set stays below
    familiar: float  # the model is surer of its own images than of corrupted ones at least this often
    strange: float  # ... and of out-of-distribution images at most this often
    seams: float  # what cutting adds to that even out of distribution

    def missing(self, conditions: Conditions) -> str | None:
        """The field of the conditions that must be measured next."""
        if self._hopeless(conditions) or conditions.crowding < self.even:
            return None
        if conditions.surer_than_turned is None:
            return "surer_than_turned"
        settled = conditions.surer_than_turned >= self.familiar or conditions.surer_than_cut is not None
        return None if settled else "surer_than_cut"

    def asked(self, conditions: Conditions, counts_images: bool = False) -> float:
        """Of a rule that itself `counts_images`, nothing is asked for their being few."""
        if self._hopeless(conditions):
            return self.most
        least = self.on_few * (conditions.images < self.few_images and not counts_images)
        if conditions.crowding < self.even or conditions.surer_than_turned is None:
            return least
        familiarity = max(conditions.surer_than_turned, (conditions.surer_than_cut or 0) - self.seams)
        return max(least, self.most * min((self.familiar - familiarity) / (self.familiar - self.strange), 1))

    def _hopeless(self, conditions: Conditions) -> bool:
        """In large images, corrupting them tells even a lopsided set of the model's own from another's."""
        lopsided = conditions.top_share > self.lopsided + 1 / conditions.classes
        return conditions.generated or (lopsided and conditions.small)
