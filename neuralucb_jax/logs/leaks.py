"""Refuses the columns of a log that were written after the arm was chosen.

A policy could copy the logged action or its reward from them, and would be credited with rewards that it cannot earn.
"""

from collections.abc import Collection, Sequence

import numpy as np

from neuralucb_jax.logs.fields import Field, Number, Vector, Vocabulary
from neuralucb_jax.logs.luck import Draws, evidence_on
from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.words import listed

MOST_ROWS, MOST_ENTRIES = 50_000, 32  # that are tested, of the log and of a vector
REPEATS = 10  # with fewer rows for an arm or a value, they may go together by chance
BINS = 4  # for each arm, the quantile bins into which a numeric column is cut
NATS, STDERRS = 0.05, 4  # by which a column must predict the action better than the propensities do
UNEXPLAINED = 0.05  # without propensities, the action must explain all but this share of a quantity's variance
BALANCE_STDERRS, BALANCE_SPREADS, FEWEST_EFFECTIVE = 5, 0.02, 30  # by which an arm's rows must differ from the others'
PINNED_SHARE, PINNED_ERRORS = 0.2, 0.01  # of the rows, and of the other rewards that they would have by chance
VARYING_SHARE, FEWEST_CHANGES = 0.1, 50  # of an arm's rows, in which a feature differs from the row before

_ANSWERS = "Leave {them} out with `drop` (`--drop`), or name what is known before the choice under `keep` (`--keep`)."


def refuse_leaks(columns: Columns, fields: Sequence[Field], draws: Draws, keep: Collection[str]) -> None:
    """Refuses the `fields` that follow the reward, or the arm beyond its propensity, unless they are under `keep`."""
    rows = np.sort(np.random.default_rng(0).permutation(len(columns))[:MOST_ROWS])
    columns, draws = columns.take(rows), Draws._make(None if x is None else x[rows] for x in draws)
    actions, rewards, propensities = draws[:3]
    is_draw = np.ones(len(rows), bool)  # of a unit's rows, only one is a draw of the arm
    if draws.units is not None:
        is_draw = np.isin(np.arange(len(rows)), np.unique(draws.units, return_index=True)[1])

    def tells_the_arm(values: np.ndarray, is_category: bool) -> bool:
        known = is_draw & (~np.isnan(values) | (propensities is not None))
        values, arms = values[known], np.unique(actions[known], return_inverse=True)[1]
        if propensities is None:
            return _predicts(values, is_category, arms, None)
        return any(test(values, is_category, arms, propensities[known]) for test in (_predicts, _is_unbalanced))

    found: dict[str, list[str]] = {"pins": [], "follows": [], "describes": [], "depends": []}
    bins = {}
    for field in fields:
        name, is_category, entries = field.name, isinstance(field, Vocabulary), _entries(columns, field)
        bins[name] = [_commonest(_binned(values, is_category, 2 * BINS)) for values in entries]
        if name in keep:
            continue
        if any(_pins(values, is_category, actions, rewards) for values in entries):
            found["pins"].append(name)
        if any(tells_the_arm(values, is_category) for values in entries):
            found["depends" if _varies(entries, actions) else "describes"].append(name)
    named = [name for names in found.values() for name in names]
    for name, evidence in evidence_on(bins, draws, named).items():
        if evidence.is_feature and name in found["pins"]:
            found["pins"].remove(name)  # as "in stock" does, it pins the reward down before the choice
        elif evidence.is_outcome and name not in (*named, *keep):
            found["follows"].append(name)
    for kind in ("describes", "depends"):
        found[kind] = [name for name in found[kind] if name not in found["pins"]]
    problems = {
        "pins": "{names} {is} all but enough to know the reward",
        "follows": "{names} know{s} whether the draw of the arm was lucky, as only an outcome can",
        "describes": "{names} give{s} the logged action away",
        "depends": "{names} depend{s} on the logged arm beyond its propensity",
    }
    if said := [problems[kind].format_map(_words(names)) for kind, names in found.items() if names]:
        advice = (
            " Name the played arm's own features under `arm_features` (`neuralucb fit --arm-features`), and what the "
            "arm was drawn once for, such as a user, under `unit` (`--unit`)."
        )
        answers = _ANSWERS.format_map(_words([name for names in found.values() for name in names]))
        raise ValueError(
            f"{', and '.join(said)}. What is recorded after the choice would make a policy and its value wrong."
            f"{advice * bool(found['describes'])} {answers}"
        )


def refuse_varying(columns: Columns, fields: Sequence[Field], actions: np.ndarray, keep: Collection[str]) -> None:
    """Refuses arms' `fields` that vary from call to call, given rows from the oldest to the newest."""
    if names := [f.name for f in fields if f.name not in keep and _varies(_entries(columns, f), actions)]:
        problem = "{names} {is} different from call to call, and so no feature of an arm. Its last row would decide. "
        raise ValueError((problem + _ANSWERS).format_map(_words(names)))


def _words(names: list[str]) -> dict[str, str]:
    noun, s, verb, them = ("column", "s", "is", "it") if len(names) == 1 else ("columns", "", "are", "them")
    return {"names": f"the {noun} {listed(names)}", "s": s, "is": verb, "them": them}


def _entries(columns: Columns, field: Field) -> np.ndarray:
    """Returns a column, or some entries of its vectors, with NaN for a gap: [entries, rows]."""
    if isinstance(field, Vocabulary):
        return np.where(columns.gaps(field.name), np.nan, columns.categories(field.name)[0])[None]
    if isinstance(field, Number):
        return columns.numbers(field.name)[None]
    vectors = (columns.vectors(field.name) if isinstance(field, Vector) else field.encode_column(columns, field.name)).T
    return vectors[np.unique(np.linspace(0, len(vectors) - 1, MOST_ENTRIES).astype(int))]


def _binned(values: np.ndarray, is_category: bool, num_bins: int) -> np.ndarray:
    """Numbers the distinct values, or the quantile bins of many numbers. A value that fills a bin has its own."""
    distinct, codes = np.unique(values, return_inverse=True)
    if is_category or len(distinct) <= num_bins:
        return codes
    edges = np.nanquantile(values, np.arange(1, num_bins) / num_bins, method="lower")
    edges, repeats = np.unique(np.append(edges, np.nanmax(values)), return_counts=True)
    places = np.searchsorted(edges, values)
    return np.unique(2 * places + np.isin(values, edges[repeats > 1]), return_inverse=True)[1]


def _commonest(codes: np.ndarray) -> np.ndarray:
    """Renumbers the commonest codes from 0, and gives all the others one more."""
    return np.minimum(np.argsort(np.argsort(-np.bincount(codes), kind="stable")), 4 * BINS).astype(np.int16)[codes]


def _varies(entries: np.ndarray, actions: np.ndarray) -> bool:
    """Says whether a column often differs from the last row in which the same arm had a value."""
    rows = np.flatnonzero(~np.isnan(entries).all(axis=0))
    rows = rows[np.argsort(actions[rows], kind="stable")]
    changes = np.diff(np.nan_to_num(entries[:, rows])).any(axis=0)[np.diff(actions[rows]) == 0]
    return bool(changes.sum() > max(FEWEST_CHANGES, VARYING_SHARE * len(changes)))


def _pins(values: np.ndarray, is_category: bool, actions: np.ndarray, rewards: np.ndarray) -> bool:
    """Says whether, for a good share of the rows, the value leaves only the commonest reward, whatever the arm."""
    distinct, counts = np.unique(rewards, return_counts=True)
    codes, is_other = _binned(values, is_category, 2 * BINS), rewards != distinct[np.argmax(counts)]
    expected = np.bincount(codes) * is_other.mean()
    is_pinned = ((expected >= REPEATS) & (np.bincount(codes, is_other) <= PINNED_ERRORS * expected))[codes]
    rivals = is_pinned.sum() - np.bincount(actions[is_pinned], minlength=1).max()  # one arm alone may just be good
    return bool(is_pinned.mean() >= PINNED_SHARE and rivals * is_other.mean() >= REPEATS)


def _predicts(values: np.ndarray, is_category: bool, actions: np.ndarray, propensities: np.ndarray | None) -> bool:
    """Says whether a column all but gives the action away."""
    distinct, codes = np.unique(values, return_inverse=True)
    num_arms = int(actions.max(initial=0)) + 1
    if len(distinct) < 2 or len(values) < REPEATS * num_arms:
        return False
    if propensities is None or (propensities < 1).any():  # a deterministic logging policy may follow one column
        pairs = len(np.unique(codes * num_arms + actions))
        if pairs == num_arms and np.sort(np.bincount(codes))[-2] >= REPEATS:
            return True  # each arm has one value
    if propensities is None:
        means = np.bincount(actions, values) / np.bincount(actions)
        return not is_category and bool(np.var(values - means[actions]) < UNEXPLAINED * np.var(values))
    # Nothing known before the choice can predict the action better than its propensity does. So compare the two by
    # log-likelihood, predicting each row's action from the other rows with the same value.
    codes = _binned(values, is_category, BINS * num_arms)
    pair = np.unique(codes * num_arms + actions, return_inverse=True)[1]
    shares = (np.bincount(actions) / len(actions))[actions]
    # If some arms' rows were taken out of the log, the others are more likely there than their propensities say.
    chances = np.clip(propensities * max(np.mean(1 / propensities) / num_arms, 1), shares, 1)
    gains = np.log((np.bincount(pair)[pair] - 1 + shares) / np.bincount(codes)[codes] / chances)
    return bool(gains.mean() > NATS + STDERRS * gains.std() / np.sqrt(len(gains)))


def _is_unbalanced(values: np.ndarray, is_category: bool, actions: np.ndarray, propensities: np.ndarray) -> bool:
    """Says whether a column's distribution differs between the arms, although each row is weighted by 1/propensity.

    That weighting makes each arm's rows resemble all rounds in whatever was known before the choice. Where an arm had
    no chance in some rounds, its weights sum to less, and its rows may differ by that share.
    """
    weights, codes = 1 / propensities, _binned(values, is_category, 2 * BINS)
    totals, squares = (np.bincount(actions, weights**power) for power in (1, 2))
    effective, unseen = totals**2 / squares, np.abs(totals / max(totals.mean(), len(values)) - 1)
    slack = (unseen + unseen.mean())[effective >= FEWEST_EFFECTIVE]
    commonest = np.argsort(-np.bincount(codes))[: 2 * BINS]
    for marks in (codes == code if is_category else codes <= code for code in commonest):
        gaps = marks - weights @ marks / weights.sum()
        means = np.bincount(actions, weights * gaps) / totals
        variances = np.maximum(np.bincount(actions, (weights * gaps) ** 2) / totals**2, marks.var() / effective)
        others = (totals**2 @ variances - totals**2 * variances) / totals.sum() ** 2
        errors = np.sqrt((1 - totals / totals.sum()) ** 2 * variances + np.abs(others))
        excess = np.abs(means) - BALANCE_STDERRS * errors - BALANCE_SPREADS * marks.std()
        if (excess[effective >= FEWEST_EFFECTIVE] > slack * max(marks.mean(), 1 - marks.mean()) + 1e-9).any():
            return True
    return False
