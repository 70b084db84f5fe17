"""Estimates what a policy would earn on logged rows that it has not learned from. Every report comes from here."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.text import warnings_of
from neuralucb_jax.logs.encoder import IDENTITY
from neuralucb_jax.logs.offers import Requests
from neuralucb_jax.logs.rounds import Rounds
from neuralucb_jax.offline.estimators import Estimate, Sampling, difference_of, mean_of
from neuralucb_jax.offline.evaluation import Evaluation, Scored
from neuralucb_jax.policy.prices import Scores
from neuralucb_jax.policy.scoring import scores_of, under
from neuralucb_jax.policy.snapshot import Snapshot

METHOD = "shrunk_doubly_robust"
NUM_BUDGETS = 7  # on the curve of reward against budget


class Judged(NamedTuple):
    """A way to choose among the arms, and what it is worth."""

    chances: np.ndarray  # [rows, slots]
    evaluation: Evaluation
    figures: dict[str, Any]


class PolicyEvaluation:
    """A policy and some rows of a log. Its figures are in the log's units, and as JSON can hold them.

    If the rows were drawn from the log `by_rows`, each is one draw, however many rounds it stands for.
    """

    def __init__(
        self, snapshot: Snapshot, rounds: Rounds, rows: np.ndarray, subject: str = "the policy", by_rows: bool = False
    ) -> None:
        self.snapshot, self.rounds, self.rows, self._subject = snapshot, rounds, rows, subject
        self.scores = scores_of(snapshot, rounds.requests(snapshot.arms, rows))
        self.sign = 1 if snapshot.ceiling is None else -1  # of a difference that is a gain
        self._rewards = rounds.rewards[rows]
        self._sampling = Sampling(units=rounds.numbered_units(rows))
        if rounds.weights is not None:
            weights = rounds.weights[rows]
            counts = 1.0 if by_rows or rounds.is_sampled else np.maximum(weights, 1)
            self._sampling = self._sampling._replace(sizes=weights / (weights.mean() or 1), counts=counts)
        logged = None if rounds.propensities is None else rounds.propensities[rows]
        self.evaluation = self._evaluation(self.scores.probability, self.scores.mean, self._rewards, logged)
        self.warnings: list[str] = []

    @functools.cached_property
    def method(self) -> str:
        """The method of the figure to show first. Weights say nothing of the choices that a log never makes."""
        return self._method_for(self._subject, self.evaluation)

    def value(self, method: str | None = None) -> dict[str, Any]:
        """Returns the policy's mean reward, with its interval."""
        return self._figures(self._subject, self.evaluation, method or self.method)

    def logged(self, outcomes: np.ndarray | None = None) -> dict[str, Any]:
        """Returns the logging policy's mean reward, or its mean of other outcomes."""
        rounds = self.evaluation.rounds(METHOD)
        mean = (
            mean_of(rounds.rewards, self._sampling, rounds.variances)
            if outcomes is None
            else mean_of(outcomes, self._sampling)
        )
        return figures(Estimate(*mean, len(self.rows)))

    @functools.cached_property
    def own(self) -> Judged:
        """The policy's own choices."""
        return Judged(self.scores.probability, self.evaluation, self.value())

    def playing(self, chances: np.ndarray, subject: str) -> Judged:
        """Judges other choices. What is wrong with that estimate stands among its own figures."""
        logged, count = None if self.rounds.propensities is None else self.evaluation.propensities, len(self.warnings)
        evaluation = self._evaluation(chances, self.scores.mean, self._rewards, logged)
        found = self._figures(subject, evaluation, self._method_for(subject, evaluation))
        self.warnings[:], caught = self.warnings[:count], self.warnings[count:]
        return Judged(chances, evaluation, found | {"warnings": caught})

    def cost_of(self, judged: Judged) -> dict[str, Any]:
        """Returns what some choices cost, if the policy keeps costs, and whether that surely exceeds its budget."""
        if self.snapshot.costs is None:
            return {}
        cost, budget = self.cost(self.scores._replace(probability=judged.chances)), self.snapshot.costs.budget
        return {"cost": cost, "over_budget": budget is not None and ((cost or {})["interval"][0] or 0) > budget}

    def difference(self, first: Judged, second: Judged | None, marks: Any = None) -> dict[str, Any]:
        """Returns the paired difference from other choices or the logging policy's, on all the rows or the marked."""
        is_weighted = "direct" not in (first.figures["method"], second and second.figures["method"])
        if is_weighted or marks is not None:
            each = (x and x.evaluation.rounds(METHOD if is_weighted else "direct") for x in (first, second))
            ours, theirs = (x and (x if marks is None else x.only(marks)) for x in each)
            found = difference_of(ours, theirs)  # type: ignore[arg-type]
            if not is_weighted:
                gaps = ours.expected - (theirs.expected if theirs else ours.rewards)  # type: ignore[union-attr]
                found = mean_of(gaps, ours.sampling)[0], found[1]  # type: ignore[union-attr]
        else:
            a, b = first.figures, second.figures if second else self.logged()
            found = a["value"] - b["value"], np.hypot(a["stderr"] or np.inf, b["stderr"] or np.inf)
        gain = self.sign * found[0]
        is_known = is_weighted and abs(gain) > tuning.INTERVAL_STDERRS * found[1]
        verdict = "unknown" if not is_known else "better" if gain > 0 else "worse"
        shown = figures(Estimate(*found, len(self.rows)))
        return {
            "difference": shown["value"],
            "difference_interval": shown["interval"],
            "difference_method": METHOD if is_weighted else "direct",
            "verdict": verdict,
        }

    def costs(self) -> dict[str, Any]:
        """Returns the policy's mean cost beside the logging policy's, and the reward under several budgets."""
        if (costs := self.snapshot.costs) is None:
            return {}

        def point(budget: float) -> dict[str, Any]:
            scores = under(self.snapshot, self.scores, budget)
            evaluation = self._evaluation(scores.probability, scores.mean, self._rewards, self.evaluation.propensities)
            return {"budget": budget, "reward": self._quietly(evaluation), "cost": self.cost(scores)}

        least, most = costs.curve.least, max(costs.curve.costs[0], costs.curve.least)
        budgets = np.unique((np.geomspace if least > 0 else np.linspace)(least, most, NUM_BUDGETS)).tolist()
        logged = None if self.rounds.costs is None else self.logged(self._spent())
        return self.cost_of(self.own) | {"logged_cost": logged, "curve": list(map(point, budgets))}

    def cost(self, scores: Scores | None = None) -> dict[str, Any] | None:
        """Returns the mean cost, if the policy keeps costs."""
        if (scores := scores or self.scores).cost is None:
            return None
        return self._quietly(
            self._evaluation(scores.probability, scores.cost, self._spent(), self.evaluation.propensities)
        )

    def _spent(self) -> np.ndarray:
        """Returns each row's cost. Where none was logged, the policy's own prediction stands in."""
        predicted = self.scores.cost[np.arange(len(self.rows)), self.rounds.slots(self.rows)]
        logged = predicted if self.rounds.costs is None else self.rounds.costs[self.rows]
        return np.where(np.isnan(logged), predicted, logged)

    def _evaluation(
        self, chances: np.ndarray, means: np.ndarray, outcomes: np.ndarray, propensities: Any
    ) -> Evaluation:
        """The logged arms that the policy lacks count as one more arm, which it never plays."""
        arms, more = self.rounds.slots(self.rows), ((0, 0), (0, int((self.rounds.slots(self.rows) < 0).any())))
        contexts = self.snapshot.packings.record.context(self.rounds.records[self.rows])
        scored = Scored(np.pad(chances.astype(np.float32), more), np.pad(means, more, "mean"))
        masks = np.pad(self.scores.offered, more, constant_values=True)
        columns = contexts, np.where(arms < 0, chances.shape[1], arms), outcomes, propensities, masks
        return Evaluation(scored, None, *columns, jax.random.key(self.snapshot.seed), self._sampling)

    def _method_for(self, subject: str, evaluation: Evaluation) -> str:
        if (missed := evaluation.missed) <= tuning.MOST_MISSED:
            return METHOD
        self.warnings.append(
            f"The log misses about {missed:.0%} of the choices of {subject}, so no weighted estimate can be made. The "
            "direct method guesses their rewards from a model, and its interval leaves out that model's bias."
        )
        return "direct"

    def _figures(self, subject: str, evaluation: Evaluation, method: str) -> dict[str, Any]:
        caught: list[str] = []
        with warnings_of(subject, caught.append):
            found = figures(evaluation.estimate(method))
        self.warnings += [text for text in caught if method != "direct" and text not in self.warnings]
        return found | {"method": method}

    def _quietly(self, evaluation: Evaluation) -> dict[str, Any]:
        with warnings.catch_warnings(action="ignore"):  # the figure that is shown first has had them
            return figures(evaluation.estimate(METHOD if evaluation.missed <= tuning.MOST_MISSED else "direct"))


def figures(estimate: Estimate) -> dict[str, Any]:
    """Returns an estimate and its 95% interval, with None for a NaN or an infinity, which JSON cannot hold."""
    ends = (estimate.value + sign * tuning.INTERVAL_STDERRS * estimate.stderr for sign in (-1, 1))
    return {name: number(x) for name, x in estimate._asdict().items()} | {"interval": list(map(number, ends))}


def number(value: float) -> float | None:
    """Returns a float that JSON can hold."""
    return float(value) if np.isfinite(value) else None


def by_arm(snapshot: Snapshot, scores: Scores, values: np.ndarray) -> np.ndarray:
    """Sums `values` [rows, slots] for each of the policy's arms."""
    return np.bincount(scores.arms.ravel() + 1, values.ravel(), len(snapshot.arms.names) + 1)[1:]


def shares_of(snapshot: Snapshot, scores: Scores) -> list[list[Any]]:
    """Lists each arm with its share of the choices, from the largest."""
    shares = by_arm(snapshot, scores, scores.probability) / len(scores.arms)
    shares = zip(snapshot.arms.names.values(), shares.tolist(), strict=True)
    return sorted(map(list, shares), key=lambda pair: -pair[1])


def influences(snapshot: Snapshot, requests: Requests, scores: Scores) -> list[list[Any]]:
    """Lists each field with the share of the choices that change if its values are shuffled, from the largest."""
    rng, found = np.random.default_rng(0), []
    places = [(name, "records", at) for name, at in snapshot.encoder.places.items()]
    if snapshot.arms.encoder and requests.features is not None:
        places += [(name, "features", at) for name, at in snapshot.arms.encoder.places.items() if name != IDENTITY]
    rows = rng.permutation(len(requests.records))[: max(sizes.FIELDS_SHUFFLED // max(len(places), 1), 128)]
    for name, part, at in places:
        values = getattr(mixed := requests.take(rows), part)
        values[..., at] = np.roll(values[..., at], 1, axis=0)
        changes = scores_of(snapshot, mixed).probability - scores.probability[rows]
        found.append([name, float(np.abs(changes).sum(axis=1).mean() / 2)])
    return sorted(found, key=lambda pair: -pair[1])
