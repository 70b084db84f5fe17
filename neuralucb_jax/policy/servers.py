"""Takes out of a policy whatever would show a user's row in the file for servers."""

import dataclasses
from typing import Any

import jax
import numpy as np

from neuralucb_jax._core import tuning
from neuralucb_jax.contexts.structure import numbers_by_part
from neuralucb_jax.covariances.base import chooses_by_rows
from neuralucb_jax.learners.neural import NeuralState
from neuralucb_jax.logs.fields import Number, Vector
from neuralucb_jax.logs.learned import Learned
from neuralucb_jax.policy.costs import Recent
from neuralucb_jax.policy.snapshot import Snapshot


def check_can_serve(snapshot: Snapshot) -> None:
    """Refuses a policy that cannot be saved without its rows."""
    if chooses_by_rows(snapshot.state):
        raise ValueError(
            "A kernel or a dual Z chooses by the rows that it has seen, so they cannot be left out. Save the whole "
            "policy, or use another agent."
        )


def for_servers(snapshot: Snapshot) -> Snapshot:
    """Returns a policy without extreme values, which ignores a number if its scales rest on only a few rows."""
    check_can_serve(snapshot)
    encoders, costs, absent = [snapshot.encoder, snapshot.arms.encoder], snapshot.costs, set[tuple[int, str]]()

    def public(own: Any) -> Any:
        if not isinstance(own, NeuralState):
            return own
        scales = own.scales.without_extremes()
        count = int(np.minimum(own.replay.horizon(snapshot.agent.discount), own.replay.recent))
        if scales.columns is None or not count:
            return own.replace(scales=scales)
        parts = numbers_by_part(own.replay.take(jax.numpy.arange(count)).contexts)
        is_rare = np.zeros(scales.columns.shape[1], bool)
        for index, ((numbers, columns), encoder) in enumerate(zip(parts, encoders, strict=False)):
            for name, places, marks, is_absent in _rare(encoder, np.asarray(numbers)):
                # An arm's own features are in the file anyway. Those that came with the requests are not.
                if not index or all(features[name] is None for features in snapshot.arms.features.values()):
                    is_rare[columns][places] = marks
                    absent.update([(index, name)] * is_absent)
        return own.replace(scales=scales.replace(columns=np.where(is_rare, 0, scales.columns)))

    def without_fills(index: int, encoder: Any) -> Any:
        fields = (dataclasses.replace(f, fill=f.centre) if (index, f.name) in absent else f for f in encoder.fields)
        return dataclasses.replace(encoder, fields=tuple(fields))

    def mapped(state: Any) -> Any:
        return jax.tree.map(public, state, is_leaf=lambda node: isinstance(node, NeuralState))

    state = mapped(snapshot.state)
    encoder, own = without_fills(0, snapshot.encoder), snapshot.arms.encoder and without_fills(1, snapshot.arms.encoder)
    costs = costs and costs._replace(state=mapped(costs.state), recent=Recent(*(x[:0] for x in costs.recent)))
    arms = dataclasses.replace(snapshot.arms, encoder=own)
    return snapshot._replace(state=state, encoder=encoder, arms=arms, learned=Learned(), costs=costs)


def _rare(encoder: Any, numbers: np.ndarray) -> list[tuple[str, slice, np.ndarray, bool]]:
    """Lists each quantity with its places, which of them few rows decide, and whether few rows have it at all."""
    found = []
    for field in (field for field in encoder.fields if isinstance(field, Number | Vector)):
        places = slice((whole := encoder.places[field.name]).start, whole.stop - field.has_flag)
        values, present = numbers[:, places], len(numbers) - field.has_flag * numbers[:, whole.stop - 1].sum()
        departures = np.sum(values != np.median(values, axis=0), axis=0) * ~np.isin(values, (0, 1)).all(axis=0)
        is_absent = bool(present < tuning.FEWEST_BEHIND)
        found.append(
            (field.name, places, is_absent | (departures > 0) & (departures < tuning.FEWEST_BEHIND), is_absent)
        )
    return found
