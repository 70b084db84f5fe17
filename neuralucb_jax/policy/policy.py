"""`Policy`, the library's one mutable object. It holds an immutable `Snapshot`, which each change replaces."""

import os
import reprlib
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

from neuralucb_jax._core.settings import check_count
from neuralucb_jax.agents.guest import Guest
from neuralucb_jax.policy import storage
from neuralucb_jax.policy.agents import agent_for, exploration_of, is_factory
from neuralucb_jax.policy.arms import Name, as_list, new_arms
from neuralucb_jax.policy.choosing import Choice, choose
from neuralucb_jax.policy.forks import refuse_forked
from neuralucb_jax.policy.snapshot import Snapshot, from_example, updated, wishes_for, with_arms, without_arms
from neuralucb_jax.tables.words import listed


class Policy:
    """Chooses arms by name for records such as `{"country": "DE", "tokens": 120}`, and learns from their rewards.

    It holds an agent, its state, and an encoder of the records. Any number of threads may call its methods, and
    `select` never waits for learning. A call that raises changes nothing. To start from logs, use `Policy.from_logs`.

    Args:
        arms: the arms' names, or a dict from each name to a dict of that arm's features.
        example: a typical record. Its numbers are quantities, also when given as text, and its lists are vectors. The
            rest are categories, as is a whole number under a name such as "user_id". None means no context.
        categorical: the fields that are categories even if they hold numbers.
        capacity: about how many different values a categorical field can tell apart, or a dict of that by field.
            Further values are mixed up with each other. By default 64, or 131,072 for a name such as "user_id", and
            fewer for an agent that takes categories as one-hot columns.
        missing: the strings that stand for a missing value, besides the empty one. By default "?", "NA" and the like.
        agent: anything with `init`, `select` and `update`, or a function from the number of arms to such an agent, as
            the class `LinUCB` is. None is `Auto`. An agent of this library needs no `num_arms`.
        epsilon: the share of choices that are made at random, so that the policy's own logs can be evaluated. None is
            0.05, unless the agent's rule already explores at random.
        seed: makes the choices repeat. With None they are drawn afresh, and the initial state has the seed 0.
        variables: a pretrained network's, as for `Agent.init`. The record's numbers then reach the agent as they are,
            in the order of the fields and with no columns added.
    """

    _snapshot: Snapshot

    def __init__(
        self,
        arms: Sequence[Name] | Mapping[Name, Mapping[str, Any]],
        example: Mapping[str, Any] | None = None,
        *,
        categorical: Sequence[str] = (),
        capacity: int | Mapping[str, int] | None = None,
        missing: Sequence[str] | None = None,
        agent: Any = None,
        epsilon: float | None = None,
        seed: int | None = None,
        variables: Any = None,
    ) -> None:
        refuse_forked()
        if not (arms := new_arms(arms)):
            raise ValueError("arms is empty. Give the name of at least one arm.")
        built = agent_for(agent, None if isinstance(arms, Mapping) else len(arms), epsilon)
        example = {} if example is None else example
        wishes = wishes_for(built, categorical, capacity, missing, variables)
        snapshot = from_example(built, arms, example, wishes, _checked_seed(seed), variables)
        self._start(snapshot.choosing_its_discount(is_factory(agent)))

    @classmethod
    def from_logs(
        cls,
        logs: Any,
        *,
        action: str | None = None,
        reward: str | None = None,
        propensity: str | None = None,
        arm_features: Sequence[str] = (),
        categorical: Sequence[str] = (),
        drop: Sequence[str] = (),
        capacity: int | Mapping[str, int] | None = None,
        missing: Sequence[str] | None = None,
        agent: Any = None,
        epsilon: float | None = None,
        seed: int | None = None,
        variables: Any = None,
        keep: Sequence[str] = (),
        time: str | None = None,
        discount: float | None = None,
    ) -> Self:
        """Builds a policy from logged rounds, and learns from them all. A file is streamed, so it may be of any length.

        Every other column becomes a field of the records, except empty ones, dates, times of day, row counters, and
        ids or text that hardly repeat. A warning names those, unless they are under `drop`. A categorical field's
        capacity is by default about twice the number of its distinct values. Unless `agent` is an instance, it gets
        the logistic loss if all rewards are 0 or 1. The arms are sorted by name, which is the order that a pretrained
        network's outputs must have. The other arguments are those of `Policy`.

        Args:
            logs: a path, a data frame or a list of dicts, with a row for each round.
            action: the column of the arms' names. By default "action", "arm" or "item_id".
            reward: the column of the rewards. By default "reward", "click" or "label".
            propensity: the column of the logged probabilities, if there is one. By default "propensity",
                "propensity_score" or "pscore".
            arm_features: the columns that describe the played arm. With them, `select` may offer arms never seen.
            drop: columns to leave out.
            keep: columns that are known before the choice, although they look like outcomes and would be refused.
            time: the column that says when each round was played. By default a column of dates, or the rows' order.
            discount: the agent's. By default it is whatever predicts the newest rows best, here and in each later log,
                unless `agent` is an instance.
        """
        from neuralucb_jax.policy.lessons import learned
        from neuralucb_jax.policy.logs import first_log

        refuse_forked()
        named = {"action": action, "reward": reward, "propensity": propensity, "time": time}
        columns: Any = {"drop": drop, "categorical": categorical, "arm_features": arm_features, "missing": missing}
        options: Any = {"capacity": capacity, "agent": agent, "epsilon": epsilon, "seed": _checked_seed(seed)}
        with first_log(logs, named, **columns, **options, keep=keep, variables=variables) as (log, snapshot, notes):
            if notes:
                warnings.warn(f"Among the columns of the logs: {'; '.join(notes)}.", stacklevel=2)
            return cls.__new__(cls)._start(learned(snapshot.with_discount(discount), log))  # noqa: SLF001

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        agent: Any = None,
        *,
        seed: int | None = None,
        variables: Any = None,
        epsilon: float | None = None,
    ) -> Self:
        """Reads what `save` wrote. The policy has learned all that the saved one had.

        Args:
            path: the file.
            agent: replaces the saved one, which is needed if that holds code of your own. Its rule and its numeric
                settings take effect. The saved `epsilon` and `discount` stay unless it has its own.
            seed: makes the choices repeat. With None they are drawn afresh, so each load explores differently.
            variables: needed only if it started from variables in another dtype than its network's own, such as
                bfloat16. Pass the same ones. The saved values replace them.
            epsilon: replaces the saved share of random choices.
        """
        refuse_forked()
        snapshot = storage.load(path, agent, _checked_seed(seed), variables, epsilon)
        return cls.__new__(cls)._start(snapshot)  # noqa: SLF001

    def select(
        self, record: Any = None, arms: Sequence[Name] | Mapping[Name, Mapping[str, Any]] | None = None
    ) -> Choice:
        """Chooses an arm for a record.

        A value may be missing (None, NaN or empty), a category may be new, and a number may be given as text. Other
        keys are ignored. An absent key, or a word where a number belongs, is a `ValueError`.

        Args:
            record: a dict with the policy's fields.
            arms: the names of the arms to choose from, or None for all. If arms have features, it may also be a dict
                from any names to their features.
        """
        refuse_forked()
        return choose(self._snapshot, self._count_choice, {} if record is None else record, arms)

    def update(self, choice: Choice | Sequence[Any] | Mapping[str, Any], reward: float) -> None:
        """Learns from the reward of a choice. If its arm has been dropped since, it only adds to `num_discarded`."""
        try:
            choice = Choice(**choice) if isinstance(choice, Mapping) else Choice(*as_list(choice))
        except TypeError:
            raise ValueError(f"choice must be what `select` returned, but it is {reprlib.repr(choice)}.") from None
        with self._learning:
            self._snapshot = updated(self._snapshot, choice.arm, choice.record, choice.features, reward)

    def learn(
        self,
        logs: Any,
        *,
        action: str | None = None,
        reward: str | None = None,
        propensity: str | None = None,
        time: str | None = None,
        again: bool = False,
    ) -> None:
        """Learns from more logs, given as to `from_logs`. Their new arms are added, and their other columns ignored.

        The actions and the rewards are in the columns that had them before, unless those are named again.
        If arms have features, each logged arm takes those of its newest row, in place of any that `add_arms` gave it.
        Propensities are checked, and do not affect what is learned. A log that was learned before is refused, unless
        it is wanted `again`.
        """
        from neuralucb_jax.policy.lessons import learned
        from neuralucb_jax.policy.logs import later_log

        named = {"action": action, "reward": reward, "propensity": propensity, "time": time}
        with self._learning, later_log(logs, named, self._snapshot) as log:
            self._snapshot = learned(self._snapshot, log, again)

    def add_arms(self, arms: Sequence[Name] | Mapping[Name, Mapping[str, Any]]) -> None:
        """Adds arms by name, or with their features if arms have any. An existing arm takes the new features."""
        with self._learning:
            self._snapshot = with_arms(self._snapshot, arms)

    def drop_arms(self, arms: Sequence[Name]) -> None:
        """Takes arms away. They are never chosen again, unless `add_arms` brings them back."""
        with self._learning:
            self._snapshot = without_arms(self._snapshot, arms)

    def save(self, path: str | os.PathLike[str], *, serving_only: bool = False) -> None:
        """Writes the policy to one file, without pickle. If this is interrupted, the previous file stays intact.

        A new file is readable by its owner alone, since it holds users' rows. With `serving_only`, it holds no row and
        no single user's value. That file chooses alike, but cannot learn.
        """
        refuse_forked()
        storage.save(path, self._snapshot._replace(num_choices=self._num_choices), serving_only)

    @property
    def arms(self) -> tuple[Name, ...]:
        """The arms' names."""
        return tuple(self._snapshot.arms.names.values())

    @property
    def fields(self) -> tuple[str, ...]:
        """The keys that a record must have."""
        return tuple(field.name for field in self._snapshot.encoder.fields)

    @property
    def agent(self) -> Any:
        """The agent that chooses."""
        agent = self._snapshot.agent
        return agent.agent if isinstance(agent, Guest) else agent

    @property
    def state(self) -> Any:
        """What the agent has learned so far."""
        state = self._snapshot.state
        return state.params if isinstance(self._snapshot.agent, Guest) else state

    @property
    def num_discarded(self) -> int:
        """How many rewards came for arms that had been dropped."""
        return self._snapshot.num_discarded

    def __repr__(self) -> str:
        snapshot = self._snapshot
        count = int(snapshot.state.num_observations)
        return (
            f"<Policy of {type(self.agent).__name__} with the arms {listed(self.arms, 5)} and the fields "
            f"{listed(self.fields, 5) or '(none)'}. It has learned from {count:,} rewards. "
            f"{exploration_of(snapshot.agent)}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A Policy is not pickled or copied. Use policy.save(path) and Policy.load(path).")

    @property
    def _learning(self) -> threading.Lock:
        refuse_forked()
        return self._lock

    def _count_choice(self) -> int:
        with self._counting:
            self._num_choices += 1
            return self._num_choices - 1

    def _start(self, snapshot: Snapshot) -> Self:
        self._snapshot, self._num_choices = snapshot, snapshot.num_choices
        self._lock, self._counting = threading.Lock(), threading.Lock()
        return self


def _checked_seed(seed: Any) -> int | None:
    return None if seed is None else check_count("seed", seed, least=0, most=2**31 - 1)
