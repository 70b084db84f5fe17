"""Finds a few groups of requests, in plain words, that a policy treats differently."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from neuralucb_jax.logs.encoder import Encoder
from neuralucb_jax.logs.fields import WEEKDAYS, Moment, Number, Vocabulary

DEPTH, CUTS = 2, 40  # the most conditions in a segment, and the thresholds that are tried for a number
LEAST_SHARE, LEAST_CHANGE = (
    0.05,
    0.05,
)  # of all the rows: in a segment, and whose arm a further condition must get right


class Condition(NamedTuple):
    """That a place in a packed record lies below a threshold, or has one value."""

    place: int
    value: float
    is_equal: bool
    words: tuple[str, str]  # for where it holds, and for where it does not

    def holds(self, records: np.ndarray) -> np.ndarray:
        """Marks the records."""
        return records[:, self.place] == self.value if self.is_equal else records[:, self.place] < self.value


class Segment(NamedTuple):
    """Some conditions, each with whether it holds, and the place of the arm that is played most there."""

    conditions: tuple[tuple[Condition, bool], ...]
    arm: int

    def holds(self, records: np.ndarray) -> np.ndarray:
        """Marks the records."""
        return np.all([condition.holds(records) == side for condition, side in self.conditions], axis=0)

    def __str__(self) -> str:
        last = {(c.place, side, c.is_equal and c.value): c.words[not side] for c, side in self.conditions}
        return " and ".join(last.values())


def segments_of(
    encoder: Encoder, labels: Mapping[str, Mapping[int, str]], records: np.ndarray, arms: np.ndarray
) -> list[Segment]:
    """Grows a small tree that predicts the `arms` which a policy favours. `labels` has the categories' names."""
    conditions = list(_conditions(encoder, labels, records))
    marks, classes = (
        np.array([c.holds(records) for c in conditions]).reshape(-1, len(arms)),
        np.unique(arms, return_inverse=True),
    )

    def grown(path: tuple[tuple[Condition, bool], ...], rows: np.ndarray) -> tuple[list[Segment], int]:
        """Returns the leaves, and the number of rows whose arm they get right."""
        own = classes[1][rows]
        counts = np.bincount(own)
        leaf = [Segment(path, int(classes[0][np.argmax(counts)]))], int(counts.max())
        if len(path) == DEPTH or not conditions:
            return leaf
        inside = np.array([np.bincount(own, mark[rows]) for mark in marks])
        sides = np.stack([inside, counts - inside])
        purity = np.sum(np.sum(sides**2, axis=2) / np.maximum(sides.sum(axis=2), 1), axis=0)  # as Gini measures it
        best = int(np.argmax(purity := purity * (sides.sum(axis=2).min(axis=0) >= LEAST_SHARE * len(arms))))
        if not purity[best]:
            return leaf
        (left, first), (right, second) = (
            grown((*path, (conditions[best], side)), rows[marks[best, rows] == side]) for side in (True, False)
        )
        return (left + right, first + second) if first + second - leaf[1] >= LEAST_CHANGE * len(arms) else leaf

    return [segment for segment in grown((), np.arange(len(arms)))[0] if segment.conditions]


def _conditions(encoder: Encoder, labels: Mapping[str, Mapping[int, str]], records: np.ndarray) -> Iterator[Condition]:
    """Words and vectors have no plain words, and are left out."""
    for field in encoder.fields:
        name, place = field.name, encoder.places[field.name].start
        if isinstance(field, Vocabulary):
            for row, label in labels.get(name, {}).items():
                yield Condition(place, row, True, (f"{name} is {label}", f"{name} is not {label}"))
        elif isinstance(field, Number):
            values = records[:, place].astype(float) * field.scale + field.centre
            step = 10 ** np.floor(np.log10(np.ptp(np.quantile(values, [0.05, 0.95])) / 20 or 1))
            for cut in np.unique(
                np.round(np.quantile(values, np.arange(1, CUTS) / CUTS, method="higher") / step) * step
            ):
                below = (cut - step / 1000 - field.centre) / field.scale
                yield Condition(place, below, False, (f"{name} under {cut:,.10g}", f"{name} from {cut:,.10g}"))
        elif isinstance(field, Moment):
            for hour in range(1, 24):
                yield Condition(place, hour / 24 - 1e-6, False, (f"{name} before {hour}:00", f"{name} from {hour}:00"))
            for index, day in enumerate((*WEEKDAYS, "weekend"), place + Moment.DAYS):
                yield Condition(index, 1, True, (f"{name} on a {day}", f"{name} not on a {day}"))
