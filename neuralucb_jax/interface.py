"""`Policy`, the library's one mutable object. It holds an immutable `Snapshot`, which each change replaces."""

import datetime
import os
import reprlib
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

from neuralucb_jax._core.settings import check_count, picked
from neuralucb_jax.agents.user import UserAgent
from neuralucb_jax.logs.arms import Name, as_list, new_arms
from neuralucb_jax.policy import storage
from neuralucb_jax.policy.agents import agent_for, exploration_of, is_factory, needs_unit_rewards
from neuralucb_jax.policy.budget import checked_cost, repriced, with_budget, with_cost
from neuralucb_jax.policy.choosing import Choice, choose, explained
from neuralucb_jax.policy.forks import refuse_forked
from neuralucb_jax.policy.snapshot import Design, Snapshot, from_example, with_arms, without_arms
from neuralucb_jax.policy.updating import checked_reward, updated
from neuralucb_jax.tables.words import listed


class Policy:
    """Chooses arms by name for records such as `{"country": "DE", "tokens": 120}`, and learns from their rewards.

    It holds an agent, its state, and an encoder of the records. Any number of threads may call its methods, and
    `select` never waits for learning. A call that raises changes nothing. To start from logs, use `Policy.from_logs`.

    Args:
        arms: the arms' names, or a dict from each name to a dict of that arm's features.
        example: a typical record. Its numbers are quantities, also when given as text, and its lists are vectors or
            tags. Text of four words or more is free text, and dates are left out. The rest are categories, as is a
            whole number under a name such as "user_id". A nested dict's fields get dotted names. None means no context.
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
        numeric: the fields that are quantities even if they look like ids or dates.
        minimize: whether what `update` reports is a loss, of which less is better.
        budget: the most that a request may cost on average. `update` then takes each `cost`.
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
        numeric: Sequence[str] = (),
        minimize: bool = False,
        budget: float | None = None,
    ) -> None:
        refuse_forked()
        if not (arms := new_arms(arms)):
            raise ValueError("arms is empty. Give the name of at least one arm.")
        built = agent_for(agent, None if isinstance(arms, Mapping) else len(arms), epsilon)
        design = picked(Design, locals())._replace(seed=_checked_seed(seed))
        snapshot = from_example(built, arms, {} if example is None else example, design)
        snapshot = snapshot._replace(ceiling=float(needs_unit_rewards(built)) if minimize else None)
        snapshot = snapshot if budget is None else with_budget(snapshot.with_costs(), budget)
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
        numeric: Sequence[str] = (),
        encoding: str | None = None,
        loss: str | None = None,
        minimize: bool | None = None,
        default_reward: float | None = None,
        weight: str | None = None,
        available: str | None = None,
        rewards: Any = None,
        key: str | None = None,
        cost: str | None = None,
        budget: float | None = None,
        combine: str | None = None,
        wait: str | float | datetime.timedelta | None = None,
        unit: str | None = None,
    ) -> Self:
        """Builds a policy from logged rounds, and learns from them all. A file is streamed, so it may be of any length.

        Every other column becomes a field of the records, except empty ones, dates, times of day, row counters, and
        ids that hardly repeat. A warning names those, unless they are under `drop`. A categorical field's
        capacity is by default about twice the number of its distinct values. The arms are sorted by name, which is the
        order that a pretrained network's outputs must have. The other arguments are those of `Policy`.

        Args:
            logs: a file, a folder or a glob of files, a data frame or a list of dicts, with a row for each round.
            action: the column of the arms' names. By default "action", "arm" or "item_id".
            reward: the column of the rewards. By default "reward", "click" or "label".
            propensity: the column of the logged probabilities, if there is one. By default "propensity",
                "propensity_score" or "pscore".
            arm_features: the columns that describe the played arm. With them, `select` may offer arms never seen.
            drop: columns to leave out.
            keep: columns that are known before the choice, although they look like outcomes and would be refused. A
                time among them becomes the time of day and the weekday.
            time: the column that says when each round was played. By default a column of dates, or the rows' order.
            discount: the agent's. By default it is whatever predicts the newest rows best, here and in each later log,
                unless `agent` is an instance.
            encoding: of text files, such as "cp1250". By default it is detected.
            loss: "squared" or "logistic". By default logistic if all rewards are 0 or 1, unless `agent` is an instance.
            minimize: whether less of the reward is better. A column named like a cost or a loss needs True or False.
            default_reward: what an empty reward stands for. Without it, one is an error.
            weight: the column that says how many rounds each row stands for. Its reward is their mean.
            available: the column that lists the arms on offer, or holds a dict of each one's features for that request.
                `select` then reads that key of a record too.
            rewards: a table of rewards that were logged apart, given as `logs` is.
            key: the column that names a request in both tables.
            cost: the column of a second outcome, which `budget` limits.
            combine: "sum", "last" or "max", for a request with several `rewards`. It is needed where those differ.
            wait: how long a reward may take, such as "7d", or seconds. Newer rows are left for a later log.
            unit: the column that names what the arm was drawn once for, such as a user. By default an id whose values
                each kept their arm. Its rows are not independent, and it is no field unless it is under `keep`.
        """
        from neuralucb_jax.logs.roles import LogOptions
        from neuralucb_jax.policy.fit import learned
        from neuralucb_jax.policy.opening import first_log, untrained

        refuse_forked()
        options, design = picked(LogOptions, locals()), picked(Design, locals())._replace(seed=_checked_seed(seed))
        with first_log(logs, options, design) as log:
            snapshot, notes = untrained(log, design)
            if notes:
                warnings.warn(f"Among the columns of the logs: {'; '.join(notes)}.", stacklevel=2)
            snapshot = learned(snapshot.with_discount(discount), log, budget=budget)
        self = cls.__new__(cls)
        return self._start(snapshot)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        agent: Any = None,
        *,
        seed: int | None = None,
        variables: Any = None,
        epsilon: float | None = None,
        budget: float | None = None,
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
            budget: replaces the saved one.
        """
        refuse_forked()
        snapshot = storage.load(path, agent, _checked_seed(seed), variables, epsilon)
        snapshot = snapshot if budget is None else with_budget(snapshot, budget)
        self = cls.__new__(cls)
        return self._start(snapshot)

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
        return choose(self._snapshot, self._count_choices, record, arms)[0]

    def select_batch(self, records: Any) -> list[Choice]:
        """Does `select` for each row of a data frame or a list of dicts, far faster. Rows are independent requests."""
        from neuralucb_jax.policy.batches import choices_for

        refuse_forked()
        return choices_for(self._snapshot, self._count_choices, records)

    def select_top(self, record: Any, count: int, arms: Any = None) -> list[Choice]:
        """Chooses `count` different arms in turn, as `select` does. Each propensity is conditional on the earlier."""
        refuse_forked()
        return choose(self._snapshot, self._count_choices, record, arms, count)

    def explain(self, record: Any = None, arms: Any = None) -> dict[Name, dict[str, float]]:
        """Returns the "mean", the "bonus" and the "probability" that `select` would give each arm, and any "cost"."""
        refuse_forked()
        return explained(self._snapshot, record, arms)

    def update(
        self, choice: Choice | Sequence[Any] | Mapping[str, Any], reward: float, cost: float | None = None
    ) -> None:
        """Learns from a choice's reward, and any cost. If its arm has been dropped, it only adds to `num_discarded`."""
        try:
            choice = Choice(**choice) if isinstance(choice, Mapping) else Choice(*as_list(choice))
        except TypeError:
            raise ValueError(f"choice must be what `select` returned, but it is {reprlib.repr(choice)}.") from None
        with self._learning:
            snapshot, played = updated(self._snapshot, choice.arm, choice.record, choice.features, reward)
            self._snapshot = with_cost(snapshot, played, cost) if played else snapshot

    def check_outcome(self, reward: float, cost: float | None = None, choice: Choice | None = None) -> None:
        """Raises a `ValueError` for a reward, a cost or a choice that it could not learn from, and changes nothing.

        A service can so refuse an outcome when it comes, though it learns only later.
        """
        snapshot = self._snapshot
        checked_reward(snapshot, reward)
        if cost is not None:
            checked_cost(snapshot, cost)
        if choice is not None:
            snapshot.encoder.clean(choice.record, "The choice's record")
            if choice.features is None:
                snapshot.arms.find(choice.arm)
            else:
                snapshot.arms.clean(choice.arm, choice.features)

    def learn(
        self,
        logs: Any,
        *,
        action: str | None = None,
        reward: str | None = None,
        propensity: str | None = None,
        again: bool = False,
        **options: Any,
    ) -> None:
        """Learns from more logs, given as to `from_logs`. Their new arms are added, and their other columns ignored.

        The `options` are `time`, `weight`, `available`, `cost`, `rewards`, `key`, `combine`, `wait`, `unit`,
        `default_reward`, `minimize` and `encoding`.

        All but `rewards` and `encoding` are as they were for the first log, unless they are given again,
        and so are the columns of the feedback. If arms have features, each logged arm takes those of its newest row,
        in place of any that `add_arms` gave it. Propensities are checked, and do not affect what is learned. A log
        with rows that were learned before is refused, unless they are wanted `again`.
        """
        from neuralucb_jax.logs.roles import LogOptions
        from neuralucb_jax.policy.fit import learned
        from neuralucb_jax.policy.opening import later_log

        self._snapshot.check_learns()
        with self._learning, later_log(logs, LogOptions(action, reward, propensity, **options), self._snapshot) as log:
            self._snapshot = learned(self._snapshot, log, again)

    def evaluate(
        self,
        logs: Any,
        *,
        against: "Policy | str | os.PathLike[str] | None" = None,
        margin: float = 0.05,
        looks: int = 1,
        **options: Any,
    ) -> dict[str, Any]:
        """Estimates what it would earn on logs that it has not learned from, and changes nothing.

        Args:
            logs: as for `learn`, with the same `options`.
            against: another policy, or its file. By default the logging policy.
            margin: the share of the size of the other policy's value that one which is "not_worse" may lose.
            looks: how many times at most this policy is tested for that, as the logs grow.

        Returns:
            A dict with the mean reward as "value", its 95% "interval", the paired "difference" from the other policy
            and the "difference_interval". The "verdict" is "better", "worse" or "unknown". "not_worse" says whether the
            interval rules out a loss beyond the margin, and "rows_needed" about how many more rows would. The
            "decision" is to ship the "policy", the best single "arm" or "neither". "against" and "best_arm" have those
            two's figures, "from_best_arm" the difference from that arm, and "segments" where the policy plays which.
            "shares" has each arm's share of the choices, and "warnings" what may be wrong with the estimate. A policy
            with costs adds its mean "cost", the "curve" of the reward against the budget, and any "best_mix" of arms.
        """
        from neuralucb_jax.logs.roles import LogOptions
        from neuralucb_jax.policy.opening import later_log
        from neuralucb_jax.reports.decision import Tolerance
        from neuralucb_jax.reports.trials import evaluated

        refuse_forked()
        tolerance = Tolerance(margin, looks).checked()
        other = Policy._current(against) if isinstance(against, Policy) else storage.load(against) if against else None
        with later_log(logs, LogOptions(**options), snapshot := self._snapshot, *filter(None, [other])) as log:
            return evaluated(log, snapshot, other, tolerance)

    def add_arms(self, arms: Sequence[Name] | Mapping[Name, Mapping[str, Any]]) -> None:
        """Adds arms by name, or with their features if arms have any. An existing arm takes the new features."""
        with self._learning:
            self._snapshot = repriced(with_arms(self._snapshot, arms))

    def drop_arms(self, arms: Sequence[Name]) -> None:
        """Takes arms away. They are never chosen again, unless `add_arms` brings them back.

        It is an error if the arms that are left could not meet the budget.
        """
        with self._learning:
            self._snapshot = with_budget(repriced(without_arms(self._snapshot, arms)), self.budget)

    def save(self, path: str | os.PathLike[str], *, serving_only: bool = False) -> None:
        """Writes the policy to one file, without pickle. If this is interrupted, the previous file stays intact.

        A new file is readable by its owner alone, since it holds users' rows. With `serving_only`, it holds no row and
        no extreme value. That file chooses alike, but cannot learn.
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
        return agent.agent if isinstance(agent, UserAgent) else agent

    @property
    def state(self) -> Any:
        """What the agent has learned so far."""
        state = self._snapshot.state
        return state.params if isinstance(self._snapshot.agent, UserAgent) else state

    @property
    def budget(self) -> float | None:
        """The most that a request may cost on average, or None. It may be assigned."""
        return self._snapshot.costs.budget if self._snapshot.costs else None

    @budget.setter
    def budget(self, budget: float | None) -> None:
        with self._learning:
            self._snapshot = with_budget(self._snapshot, budget)

    @property
    def num_discarded(self) -> int:
        """How many rewards came for arms that had been dropped."""
        return self._snapshot.num_discarded

    def __repr__(self) -> str:
        snapshot = self._snapshot
        plays = snapshot.state.monitor.plays  # which count the rounds that weighted rows stand for
        count = max(int(snapshot.state.num_observations), 0 if plays is None else sum(plays.tolist()))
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

    def _current(self) -> Snapshot:
        return self._snapshot

    def _count_choices(self, count: int) -> int:
        with self._counting:
            self._num_choices += count
            return self._num_choices - count

    def _start(self, snapshot: Snapshot) -> Self:
        self._snapshot, self._num_choices = snapshot, snapshot.num_choices
        self._lock, self._counting = threading.Lock(), threading.Lock()
        return self


def _checked_seed(seed: Any) -> int | None:
    return None if seed is None else check_count("seed", seed, least=0, most=2**31 - 1)
