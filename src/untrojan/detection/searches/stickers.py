"""The best random sticker, for a model that gives no gradients to refine one with."""

from untrojan.detection.decision.follow_ups import When
from untrojan.detection.effort import EFFORTS
from untrojan.detection.search import Search
from untrojan.inversion.screening import most_successful
from untrojan.results.measurement import Measurement


class Stickers(Search[int]):
    name, description = "stickers", "random stickers, forward only"
    budgets = dict.fromkeys(EFFORTS, 32)  # images for each of the leaders
    when = When.NO_GRADIENTS
    share = 30

    def run(self) -> list[Measurement]:
        _, leaders = self.workspace.stickers.leading(4)
        return [self.tried_on_unseen(most_successful(self.subject, leaders, self.budget), "sticker", "patch")]
