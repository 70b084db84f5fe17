"""Lets a saved policy go on under another agent. Each of that agent's settings takes effect at once, or is refused."""

import numbers
import re
from typing import Any

import jax

from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.covariances import Covariance, Dual, Full, LastLayer
from neuralucb_jax.learners.ridge import RidgeState
from neuralucb_jax.learners.state import State
from neuralucb_jax.policy.snapshot import Snapshot
from neuralucb_jax.training.tuning import Tuning

# These are read at each use, or are compared with the state's own.
_ELSEWHERE = re.compile(
    r"\.(exploration|rule|discount|learning_rate|bonus|trainer|agent|regularization|length_scale)\b"
)


def settings_in_state(agent: Any) -> dict[str, float]:
    """Returns the numeric settings from which a state's γ, its refits and its anchor follow, by their paths."""
    leaves = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(agent)}
    is_kept = (path for path in leaves if ".tuning." in path or not _ELSEWHERE.search(path))
    return {path: float(leaves[path]) for path in is_kept if isinstance(leaves[path], numbers.Real)}


def with_saved_state(blank: Snapshot, state: State, saved: dict[str, float] | None, has_rows: bool) -> State:
    """Returns a `state` for the agent of a `blank` policy, given the `saved` agent's `settings_in_state` if known."""
    given = settings_in_state(blank.agent)
    saved = given if saved is None else saved
    changes = [path.lstrip(".") for path in given | saved if given.get(path) != saved.get(path)]
    for path in (f".{path}" for path in changes if path.endswith("tuning.anchoring")):
        if (old := saved.get(path, Tuning.anchoring)) != (new := given.get(path, Tuning.anchoring)):
            raise ValueError(_absorbed(path[1:], old, new))

    def changed(old: Any, new: Any) -> Any:
        if isinstance(old, RidgeState) and jax.tree_util.all_leaves([old.constants]) and old.constants != new.constants:
            raise ValueError(_absorbed("length_scale", old.constants, new.constants))
        if not isinstance(old, Covariance) or old.regularization == new.regularization:
            return old
        if isinstance(old, Full | Dual) and not isinstance(old, LastLayer):
            raise ValueError(_absorbed("regularization", old.regularization, new.regularization))
        changes.append("regularization")
        return old.replace(regularization=new.regularization)

    state = jax.tree.map(changed, state, blank.state, is_leaf=lambda node: isinstance(node, Covariance | RidgeState))
    if not changes:
        return state
    if not has_rows and blank.agent.assemble().period:
        raise ValueError(f"A file for servers has no rows from which to apply {changes[0]}. Change the whole policy.")
    return _refreshed(blank.agent, state) if state.num_observations else blank.state


@compiled
def _refreshed(agent: Any, state: State) -> State:
    return agent.player(state).learner.refreshed(state)


def _absorbed(name: str, old: Any, new: Any) -> str:
    return (
        f"This policy's state was built with {name}={old:g}, which cannot become {new:g}. Pass the saved value, or "
        "make a new policy."
    )
