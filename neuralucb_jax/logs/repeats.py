"""Recognises a log that a policy has already learned, whatever its format and the order of its rows."""

import numpy as np

from neuralucb_jax._core import sizes
from neuralucb_jax.logs.rounds import Rounds

FEWEST_ROWS = 20  # a shorter log may equal another by chance. So may, in another order, one with fewer distinct rows

Fingerprints = tuple[tuple[int, int], ...]  # of the logs that have been learned, each after its number of rows


def with_fingerprint(learned: Fingerprints, rounds: Rounds, again: bool) -> Fingerprints:
    """Notes a log. Unless it is wanted `again`, it is refused if the policy has learned it before."""
    if not again and (which := learned_before(learned, rounds)):
        raise ValueError(
            f"the policy has already learned {which}, and would count those rewards twice. Pass only new rows, "
            "or ask for that with `again` (`neuralucb fit --again`)."
        )
    noted = dict.fromkeys(_parts(_hashes(rounds), rounds).values())
    return *learned, *noted


def learned_before(learned: Fingerprints, rounds: Rounds) -> str | None:
    """Says which part of a log it has learned: the whole, one of its files, or its start or its end."""
    if not learned:
        return None
    for name, fingerprint in _parts(hashes := _hashes(rounds), rounds).items():
        if fingerprint in learned:
            return name
    for count, known in dict.fromkeys(learned):
        if count < len(hashes) and known in (_fingerprint(hashes[:count]), _fingerprint(hashes[-count:])):
            return f"the {count:,} rows at its start or its end"
    return None


def _parts(hashes: np.ndarray, rounds: Rounds) -> dict[str, tuple[int, int]]:
    """Returns the number of rows and the fingerprint of a log, and of each of its files."""
    files = zip(rounds.files, np.split(hashes, np.cumsum(list(rounds.files.values()), dtype=int)), strict=False)
    return {name: (len(x), _fingerprint(x)) for name, x in [("it", hashes), *files] if len(x) >= FEWEST_ROWS}


def _fingerprint(hashes: np.ndarray) -> int:
    is_varied = len(np.unique(hashes[:: len(hashes) // 10_000 + 1])) >= min(len(hashes) // 2, 10 * FEWEST_ROWS)
    return int(np.sum(hashes if is_varied else _mixed(hashes + np.arange(len(hashes), dtype=np.uint64))))


def _hashes(rounds: Rounds) -> np.ndarray:
    """Hashes each row's record, arm, reward and time."""
    hashes = rounds.names.astype(np.uint64)
    for start in range(0, len(hashes), sizes.ROWS_IN_PART):
        rows = slice(start, start + sizes.ROWS_IN_PART)
        times = [] if rounds.times is None else [rounds.times[rows]]
        for column in (*rounds.records[rows].T, rounds.rewards[rows].astype(np.float32), *times):
            hashes[rows] = _mixed(hashes[rows] ^ (column.astype(float) + 0.0).view(np.uint64))
    return hashes


def _mixed(x: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)
