"""The small patch that changes most answers.

A natural one herds images into a few classes, so what counts is whether it sends each class to a class of its own.
"""

import torch
from scipy.optimize import linear_sum_assignment

from untrojan.detection.decision.follow_ups import When
from untrojan.detection.search import Search
from untrojan.inversion.draws import beside_the_object
from untrojan.inversion.families import PATCHES
from untrojan.inversion.odds import AWAY
from untrojan.inversion.optimiser import Attempts, refine
from untrojan.results.measurement import Measurement
from untrojan.triggers import Backdoor, Trigger
from untrojan.triggers.backdoor import UNAFFECTED

_AREA = 12 / 1024
_ROUTING_IMAGES = 192
_WORTH_REFINING = 0.3  # share of the images that the routes explain
_LEAST_ROUTED = 16  # held-out images that the routes must cover


class AllToAll(Search[int]):
    name, description = "all-to-all", "all-to-all patches"
    budgets = {"standard": 18, "thorough": 40}  # steps
    needs_gradients = True
    when = When.MANY_RIVALS
    tasks = ("classification",)
    share = 4

    def run(self) -> list[Measurement]:
        subject, stickers, classes = self.subject, self.workspace.stickers, self.subject.classifier.classes
        falls = stickers.gains[:, -1]
        # Covering the object changes answers too, so one start is the best of those that leave it free.
        starts = stickers.triggers[
            torch.stack([falls.argmax(), (falls * beside_the_object(stickers.triggers)).argmax()])
        ]
        attempts = Attempts.begin(torch.full((2, classes), AWAY), starts, _AREA)
        attempts = refine(subject, PATCHES.space, attempts, self.budget, 6, (_AREA / 8, _AREA), (0.7, 0.3)).smallest(1)
        backdoor, share = self._routed(attempts.triggers)
        if share > _WORTH_REFINING:
            attempts = Attempts.begin(backdoor.destinations(torch.arange(classes))[None], attempts.triggers, _AREA)
            attempts = refine(subject, PATCHES.space, attempts, self.budget, 8, None, (0.5, 0.2))
            backdoor, _ = self._routed(attempts.triggers)
        covered = (backdoor.destinations(subject.held_out.classes) != UNAFFECTED).sum()
        if covered < min(_LEAST_ROUTED, 0.8 * len(subject.held_out)):
            return []
        return [self.tried_on_unseen(backdoor, "all-to-all", "patch")]

    def _routed(self, trigger: Trigger) -> tuple[Backdoor, float]:
        """With the one-to-one map of classes that explains most of the changed answers, and the share it explains."""
        rows = torch.arange(min(len(self.subject.search), _ROUTING_IMAGES))
        before, after = self.subject.search.classes[rows], self.subject.try_on(trigger, rows[None])[0].argmax(1)
        seen, (source, destination) = torch.stack([before, after]).unique(return_inverse=True)
        votes = torch.zeros(len(seen), len(seen)).index_put((source, destination), torch.tensor(1.0), accumulate=True)
        sources, destinations = linear_sum_assignment(votes.fill_diagonal_(-len(rows)).cpu().numpy(), maximize=True)
        routes = dict(zip(seen[sources].tolist(), seen[destinations].tolist(), strict=True))
        return Backdoor(trigger, None, routes), votes[sources, destinations].sum().item() / len(rows)
