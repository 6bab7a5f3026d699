"""A Python function in the place of a network: it gives no gradients, and each image that it is shown is counted."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.core.errors import UntrojanError, explained
from untrojan.core.tasks import Task

type Function = Callable[[Tensor], Any]
_SURE = 4.0  # the logit of a label that comes with no score
_SPARE_CLASSES = 8  # for labels that the first images do not get


class OutOfQueries(UntrojanError):
    pass


class BlackBox(nn.Module):
    """Turns scores, probabilities or labels into logits. Its answers to the `first` images tell which it gives."""

    def __init__(self, function: Function, first: Tensor, task: Task, labels: Sequence[str] | None) -> None:
        super().__init__()
        self.function, self.task, self.shape = function, task, first.shape[1:]
        self.spent, self.limit, self.reserve = 0, math.inf, 0.0  # the last is kept for confirming
        self.first_answers = answers = self._ask(first)
        # One fraction an image is a probability, as in a model of two classes.
        self.gives_labels = answers.shape[1] == 1 and (answers.dtype.kind != "f" or bool((answers % 1 == 0).all()))
        if self.gives_labels:
            numbered = answers.dtype.kind in "biuf"
            seen = len(labels) if labels else int(answers.max()) + 1 if numbered else len(np.unique(answers))
            self.classes = len(labels) if labels else 2 * seen + _SPARE_CLASSES
            self.names: list[Hashable] = [*range(self.classes)] if numbered else [*(labels or np.unique(answers))]
            return
        scores = answers.astype(float)
        bounded = bool(scores.min() >= 0 and scores.max() <= 1) and task != "embedding"
        self.squashing = (
            None if not bounded else "sigmoid" if task == "multi-label" or scores.shape[1] == 1 else "softmax"
        )
        # A service rounds its probabilities, and the logarithm of 0 would pass for the firmest of answers.
        self.least = float(scores[scores > 0].min(initial=1)) / 2

    def forward(self, images: Tensor) -> Tensor:
        answers = self._ask(images)
        if self.gives_labels:
            columns = torch.tensor([self._column(one) for one in answers[:, 0].tolist()])
            return _SURE * F.one_hot(columns, self.classes).float()
        scores = torch.from_numpy(answers.astype(float))
        if self.squashing:
            sides = (one.where(one != 0, self.least).log() for one in (scores, 1 - scores))
            scores = torch.sub(*sides) if self.squashing == "sigmoid" else next(sides)
        return scores.float()

    def __deepcopy__(self, _memo: dict) -> Self:
        return self  # a function may hold a connection, and there is one count of queries

    def _ask(self, images: Tensor) -> np.ndarray:
        """A row for each image."""
        if images.shape[1:] != self.shape:
            raise ValueError("a black box is shown images of one size")
        if self.spent + len(images) > self.limit:
            raise OutOfQueries("The queries are used up; allow more of them.")
        self.spent += len(images)
        fix = "it must take a tensor [N, C, H, W] from 0 to 1, and return scores or a label for each image"
        with explained("The function failed", fix), torch.no_grad(), torch.random.fork_rng([]):
            given = self.function(images.detach().clone(memory_format=torch.contiguous_format))
            answers = np.asarray(given.cpu().double() if isinstance(given, Tensor) else given)
            if len(answers) != len(images) or answers.ndim > 2 or answers.dtype.kind == "O":
                raise ValueError(f"it gave {answers.dtype} of shape {answers.shape} for {len(images)} images")
        return answers.reshape(len(images), -1)

    def _column(self, answer: Hashable) -> int:
        if answer not in self.names:
            if len(self.names) == self.classes:
                raise UntrojanError(f"The function answered {answer!r}, which is no known class; give all as labels=.")
            self.names.append(answer)
        return self.names.index(answer)
