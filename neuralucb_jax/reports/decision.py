"""Says whether to ship a policy, the best single arm or neither, and where the policy gains."""

import math
import statistics
from typing import Any, NamedTuple

import numpy as np

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.settings import check_count
from neuralucb_jax.logs.values import as_number
from neuralucb_jax.policy.new_arms import on_trial
from neuralucb_jax.policy.scoring import scores_of
from neuralucb_jax.reports.evaluation import PolicyEvaluation, by_arm
from neuralucb_jax.reports.segments import segments_of

FALSE_PASSES = 0.05  # the most often that a policy which is worse by the margin may pass, over all looks


class Tolerance(NamedTuple):
    """What "not worse" means. `Policy.evaluate` documents each."""

    margin: float = 0.05
    looks: int = 1

    def checked(self) -> "Tolerance":
        """Refuses what cannot be meant."""
        if (
            isinstance(self.margin, str)
            or not 0 <= (margin := as_number(self.margin) or 0) <= 1
            or self.margin != margin
        ):
            raise ValueError(f"margin must be a share from 0 to 1, such as 0.05, but it is {self.margin!r}.")
        return Tolerance(margin, check_count("looks", self.looks))


def decided(judged: PolicyEvaluation, rival: PolicyEvaluation | None, taught: np.ndarray) -> dict[str, Any]:
    """Compares a policy with its rival and with single arms. Segments are found on the rows that it was `taught`."""
    snapshot, scores, other = judged.snapshot, judged.scores, rival.own if rival else None
    names = list(snapshot.arms.names.values())
    offers = np.maximum(by_arm(snapshot, scores, scores.offered), 1e-30)
    means = by_arm(snapshot, scores, scores.offered * (scores.bound - scores.bonus)) / offers
    costs = by_arm(snapshot, scores, scores.offered * (0 if scores.cost is None else scores.cost)) / offers
    is_new = np.False_ if snapshot.arms.encoder else on_trial(np.asarray(snapshot.state.monitor.plays))
    is_known = (offers > 1e-30) & ~is_new
    budget = snapshot.costs.budget if snapshot.costs and snapshot.has_budget else np.inf
    # Where the best is not on offer, the next is played. Those beyond the budget come last, from the cheapest.
    ranks = np.argsort(np.lexsort((np.where(costs <= budget, means, -costs), costs <= budget, is_known)))
    arm = judged.playing(_highest(judged, ranks), "the best single arm")
    found = judged.difference(judged.own, other) | judged.costs()
    found |= {
        "best_arm_name": names[np.argmax(ranks)],
        "best_arm": arm.figures | judged.difference(arm, other) | judged.cost_of(arm),
        "from_best_arm": judged.difference(judged.own, arm),
        "segments": _segments(judged, other, taught, names),
    }
    if snapshot.has_budget:
        shares = _best_mix(np.where(is_known, means, -np.inf), costs, budget or 0)
        chances: Any = sum(
            share * _highest(judged, np.where(np.arange(len(ranks)) == place, np.inf, ranks))
            for place, share in shares.items()
        )
        mix = judged.playing(chances, "the best mix")
        found["best_mix"] = mix.figures | judged.cost_of(mix) | {"shares": [[names[i], x] for i, x in shares.items()]}
    return found | {"decision": _decision(found, judged.sign)}


def not_worse(
    found: dict[str, Any], theirs: float | None, sign: int, rows: int, tolerance: Tolerance
) -> dict[str, Any]:
    """Tests for non-inferiority. Several looks share the chance of a false pass, by Bonferroni's inequality."""
    allowed, (low, high) = tolerance.margin * abs(theirs or 0), found["difference_interval"]
    result = {"margin": tolerance.margin, "not_worse": False, "rows_needed": None}
    if low is None or found["difference_method"] == "direct":
        return result
    stderrs = max(tuning.INTERVAL_STDERRS, statistics.NormalDist().inv_cdf(1 - FALSE_PASSES / tolerance.looks))
    reach, gain = stderrs * (high - low) / 2 / tuning.INTERVAL_STDERRS, sign * found["difference"]
    if gain - reach >= -allowed:
        return result | {"not_worse": True, "rows_needed": 0}
    room = allowed + (gain if gain > -allowed / 2 else 0)  # an estimate near the margin would ask for endless rows
    if gain + reach < -allowed or not room:
        return result
    return result | {
        "rows_needed": math.ceil(float(f"{rows * max((reach / room) ** 2 - 1, 0.5 * (gain <= -allowed / 2)):.2g}"))
    }


def _decision(found: dict[str, Any], sign: int) -> str:
    """A single arm is simpler, so it wins unless the context surely gains, or only the policy is known to be better."""
    is_good = found["verdict"] == "better" and not found.get("over_budget")
    has_good_arm = found["best_arm"]["verdict"] == "better" and not found["best_arm"].get("over_budget")
    if is_good and (found["from_best_arm"]["verdict"] == "better" or not has_good_arm):
        return (
            "policy"
            if sign * (found["from_best_arm"]["difference"] or 0) > 0 or found["best_arm"].get("over_budget")
            else "arm"
        )
    return "arm" if has_good_arm else "neither"


def _highest(judged: PolicyEvaluation, ranks: np.ndarray) -> np.ndarray:
    """Returns the probabilities of always playing the highest of `ranks` [arms] that is on offer."""
    scores = judged.scores
    best = np.argmax(np.where(scores.offered, np.append(ranks, -1)[scores.arms], -np.inf), axis=1)
    return 1.0 * (scores.offered & (np.arange(scores.offered.shape[1]) == best[:, None]))


def _best_mix(means: np.ndarray, costs: np.ndarray, budget: float) -> dict[int, float]:
    """Returns the shares of the best fixed mix within the budget, which has one arm on each side of it at most."""
    cheap, dear = (np.flatnonzero(side & np.isfinite(means)) for side in (costs <= budget, costs > budget))
    if not len(cheap):
        return {int(np.argmin(costs)): 1.0}
    best = int(cheap[np.argmax(means[cheap])])
    shares = (budget - costs[cheap, None]) / (costs[dear] - costs[cheap, None])
    values = means[cheap, None] + shares * (means[dear] - means[cheap, None])
    if not len(dear) or values.max() <= means[best]:
        return {best: 1.0}
    i, j = np.unravel_index(np.argmax(values), values.shape)
    return {int(cheap[i]): float(1 - shares[i, j]), int(dear[j]): float(shares[i, j])}


def _segments(judged: PolicyEvaluation, other: Any, taught: np.ndarray, names: list[Any]) -> list[dict[str, Any]]:
    snapshot, rounds = judged.snapshot, judged.rounds
    requests = rounds.requests(snapshot.arms, taught[-sizes.ROWS_SHOWN :])
    scores = scores_of(snapshot, requests)
    favourites = scores.arms[np.arange(len(scores.arms)), np.argmax(scores.probability, axis=1)]
    found = []
    for segment in segments_of(snapshot.encoder, rounds.labels, requests.records, favourites):
        if segment.arm >= 0 and (marks := segment.holds(rounds.records[judged.rows])).sum() >= tuning.FEWEST_HELD_OUT:
            share = float(np.average(marks, weights=rounds.counts(judged.rows)))
            said = {"where": str(segment), "arm": names[segment.arm], "share": share}
            found.append(said | judged.difference(judged.own, other, marks))
    return found
