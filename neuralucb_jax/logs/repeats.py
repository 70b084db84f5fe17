"""Recognises rows that a policy has already learned, whatever the log's format and the order of its rows.

A whole log is known by its fingerprint. For a part of one, the policy keeps sketches of its rows' hashes. A hash has
three parts: the request, which is the record with any key or time, then the arm, and then the reward.

Rows may also be equal by chance. If one log has A ordered pairs of equal rows and another has B, chance gives at most
about √(AB) pairs between them, by the Cauchy–Schwarz inequality. And requests that merely recur, as a panel of users
does, get other arms and rewards now and then, which the rows of a rolling export never do.
"""

import secrets

import numpy as np

from neuralucb_jax.logs.learned import Learned, Sketch
from neuralucb_jax.logs.rounds import Rounds
from neuralucb_jax.logs.values import hashed, mixed

FEWEST_ROWS = 20  # a shorter log may equal another by chance. So may, in another order, one with fewer distinct rows
MOST_FINGERPRINTS, SKETCH_ROWS = 1_000, 4_096
PART_BITS = 12  # of a hash, for the arm and for the reward
STDERRS = 3.0  # beyond chance, for a count of pairs
LEAST_OVERLAP = 0.025  # of the shorter side's rows
OTHER_ARMS = 0.01  # of the matching requests, that may have another arm
LEAST_KNOWN = 0.95  # of the rows up to `Learned.until`, for them all to count as learned


def with_log(learned: Learned, rounds: Rounds, again: bool) -> Learned:
    """Notes a log. Unless it is wanted `again`, it is refused if the policy has learned some of it before."""
    learned = learned if learned.sketches else learned._replace(salt=secrets.randbits(63))
    hashes, views = _hashes(rounds), _views(rounds, learned.salt)
    if not again and (which := _learned_before(learned, rounds, hashes, views)):
        raise ValueError(
            f"the policy has already learned {which}, and would count those rewards twice. Pass only new rows, "
            "or ask for that with `again` (`neuralucb fit --again`)."
        )
    sketches = dict(learned.sketches)
    for name, new in views.items():
        old = sketches.get(name, Sketch(new[:0], 0))
        new = new[~np.isin(new, old.hashes)] if again or name == "unit" else new
        smallest = np.partition(new, SKETCH_ROWS)[:SKETCH_ROWS] if len(new) > SKETCH_ROWS else new
        sketches[name] = Sketch(np.sort(np.r_[old.hashes, smallest])[:SKETCH_ROWS], old.num_rows + len(new))
    fingerprints = *learned.fingerprints, *dict.fromkeys(_parts(hashes[-1], rounds).values())
    return learned._replace(fingerprints=fingerprints[-MOST_FINGERPRINTS:], sketches=sketches)


def learned_before(learned: Learned, rounds: Rounds) -> str | None:
    """Says which part of a log it has learned: the whole, one of its files, its start or its end, or some rows."""
    return _learned_before(learned, rounds, _hashes(rounds), _views(rounds, learned.salt))


def shares_units(learned: Learned, rounds: Rounds) -> bool:
    """Says whether it has learned from other rows of this log's units, each with the same arm."""
    return (
        "unit" in learned.sketches
        and rounds.units is not None
        and _overlap(learned.sketches["unit"], _units(rounds, learned.salt)) > 0
    )


def old_rows(learned: Learned, rounds: Rounds, rows: np.ndarray) -> tuple[np.ndarray, int]:
    """Marks those of these rows with times that it has learned, if it has learned nearly all of them.

    A sketch of many rows cannot say which are the others. So all are then marked, and their number is estimated.
    """
    sketch, hashes = learned.sketches["time"], _views(rounds, learned.salt)["time"]
    known, new = (x >> PART_BITS for x in _shared(sketch, hashes[rows]))
    if (share := np.isin(new, known).mean() if len(new) else 1) < LEAST_KNOWN:
        return rows & False, 0
    if len(sketch.hashes) < SKETCH_ROWS:
        return rows & np.isin(hashes >> PART_BITS, known), 0
    return rows, round((1 - share) * rows.sum())


def _learned_before(
    learned: Learned, rounds: Rounds, hashes: list[np.ndarray], views: dict[str, np.ndarray]
) -> str | None:
    for each in hashes if learned.fingerprints else ():
        for name, fingerprint in _parts(each, rounds).items():
            if fingerprint in learned.fingerprints:
                return name
        for count, known in dict.fromkeys(learned.fingerprints):
            if count < len(each) and known in (_fingerprint(each[:count]), _fingerprint(each[-count:])):
                return f"the {count:,} rows at its start or its end"
    # Rows with other keys or other times are new, however equal their values. An id may have been numbered anew.
    common = [name for name in ("key", "time", "values") if name in views and name in learned.sketches]
    names = common[:1] + ["id"] * (common[:1] == ["values"] and "id" in views and "id" in learned.sketches)
    shared = max((_overlap(learned.sketches[name], views[name]) for name in names), default=0)
    return f"about {min(int(float(f'{shared:.2g}')), len(rounds.arms)):,} of its rows" if shared else None


def _overlap(sketch: Sketch, hashes: np.ndarray) -> float:
    """Estimates how many of these rows the sketch stands for, or returns 0 if chance explains them."""
    old, new = _shared(sketch, hashes)
    (requests, by_chance), (arms, allowed), (whole, least) = (
        _pairs(old >> bits, new >> bits) for bits in (2 * PART_BITS, PART_BITS, 0)
    )
    shares = np.bincount((hashes % 2**PART_BITS).astype(int)) / len(hashes)
    late = (1 - shares @ shares) / 2  # a reward may have come between two exports, but less often than chance differs
    if (
        whole <= least + STDERRS**2
        or requests - arms > OTHER_ARMS * arms + by_chance
        or arms - whole > late * arms + allowed
    ):
        return 0
    count = whole * sketch.num_rows / len(old)
    return count if count >= LEAST_OVERLAP * min(sketch.num_rows, len(hashes)) else 0


def _shared(sketch: Sketch, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the hashes of both sides, in the range of which the sketch has all."""
    if len(sketch.hashes) < SKETCH_ROWS:
        return sketch.hashes, hashes
    end = sketch.hashes[-1] >> 2 * PART_BITS << 2 * PART_BITS
    return sketch.hashes[sketch.hashes < end], hashes[hashes < end]


def _pairs(old: np.ndarray, new: np.ndarray) -> tuple[float, float]:
    """Counts the equal pairs between two sides, beyond those that chance gives, and returns the noise of that too."""
    (left, a), (right, b) = (np.unique(side, return_counts=True) for side in (old, new))
    _, i, j = np.intersect1d(left, right, assume_unique=True, return_indices=True)
    within = np.sqrt([a @ (a - 1), b @ (b - 1)])
    return float(a[i] @ b[j] - within.prod()), STDERRS * float(within.sum())


def _views(rounds: Rounds, salt: int) -> dict[str, np.ndarray]:
    """Hashes the rows once for each thing that may tell them apart."""
    rewards = rounds.rewards.astype(np.float32)
    records, outcomes = hashed(np.full(len(rewards), salt, np.uint64), *rounds.records.T), _outcomes(rounds, rewards)
    values = rewards * (np.abs(rewards) != 1) if rounds.weights is None or rounds.is_sampled else rounds.weights
    others = {"key": rounds.keys, "id": rounds.ids, "time": rounds.times, "values": values}
    views = {name: hashed(records.copy(), x) << 2 * PART_BITS | outcomes for name, x in others.items() if x is not None}
    return views | ({} if rounds.units is None else {"unit": _units(rounds, salt)})


def _units(rounds: Rounds, salt: int) -> np.ndarray:
    return np.unique(
        mixed(rounds.units ^ np.uint64(salt)) << 2 * PART_BITS | _outcomes(rounds, np.zeros(len(rounds.units)))
    )


def _outcomes(rounds: Rounds, rewards: np.ndarray) -> np.ndarray:
    arms = rounds.names.astype(np.uint64) % 2**PART_BITS
    return arms << PART_BITS | hashed(np.zeros_like(arms), rewards) % 2**PART_BITS


def _parts(hashes: np.ndarray, rounds: Rounds) -> dict[str, tuple[int, int]]:
    """Returns the number of rows and the fingerprint of a log, and of each of its files."""
    files = zip(rounds.files, np.split(hashes, np.cumsum(list(rounds.files.values()), dtype=int)), strict=False)
    return {name: (len(x), _fingerprint(x)) for name, x in [("it", hashes), *files] if len(x) >= FEWEST_ROWS}


def _fingerprint(hashes: np.ndarray) -> int:
    is_varied = len(np.unique(hashes[:: len(hashes) // 10_000 + 1])) >= min(len(hashes) // 2, 10 * FEWEST_ROWS)
    return int(np.sum(hashes if is_varied else mixed(hashes + np.arange(len(hashes), dtype=np.uint64))))


def _hashes(rounds: Rounds) -> list[np.ndarray]:
    """Hashes each row's record, arm, reward and time for a fingerprint, and then once more with any key."""
    times = [] if rounds.times is None else [rounds.times]
    plain = hashed(rounds.names.astype(np.uint64), *rounds.records.T, rounds.rewards.astype(np.float32), *times)
    return [plain] if rounds.keys is None else [plain, hashed(plain.copy(), rounds.keys)]
