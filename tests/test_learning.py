"""The defaults learn, and keep learning under the conditions that break bandits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_wine

import neuralucb_jax as nj
from neuralucb_jax.cli import catalog
from tests.helpers import AGENTS, ARMS, FEATURES, KEY, SMALL, assert_same, blobs, feedback, trained

# These only join parts that another of the command's agents has, or a rule that test_rules covers.
COMBINATIONS = {"auto", "blend", "ensemble", "neural-ucb-logistic", "neural-epsilon-greedy", "neural-square-cb"}


@pytest.mark.quick("neural-ucb", "neural-greedy", "lin-ucb")
@pytest.mark.parametrize("name", [name for name in catalog.AGENTS if name not in COMBINATIONS])
def test_untuned_it_has_under_half_of_uniform_plays_regret_on_real_data(name):
    features, labels = load_wine(return_X_y=True)  # Forina et al., from the UCI repository
    env = nj.envs.Classification((features - features.mean(axis=0)) / features.std(axis=0), labels)
    rounds = {"neural-ucb-authors": 120, "kernel-ucb": 400, "neural-ucb0": 400}.get(name, 1500)  # theirs cost more
    assert nj.rollout(KEY, catalog.AGENTS[name](3), env, rounds)[1].regret.mean() < (2 / 3) / 2


class Distorted(nj.envs.Environment):
    """Rescales a task, and spoils one round."""

    env: nj.envs.Classification
    feature_scale: float = 1.0
    reward_scale: float = 1.0
    reward_shift: float = 0.0
    wild_feature: float = 0.0
    wild_reward: float = 0.0
    wild_round: int = 100

    def init(self, key):
        return self.env.init(key)

    def draw(self, key, instance, t):
        context, expected, rewards, mask = self.env.draw(key, instance, t)
        context = (self.feature_scale * context).at[0].add((t == self.wild_round) * self.wild_feature)
        rewards = self.reward_scale * rewards + self.reward_shift + (t == self.wild_round) * self.wild_reward
        return nj.envs.Round(context, expected, rewards, mask)


@functools.cache
def regret_with(**change):
    return nj.simulate(KEY, nj.NeuralUCB(ARMS), Distorted(blobs(2000), **change), 1000, 4).regret.sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"feature_scale": 1e3, "reward_scale": 100.0, "reward_shift": 500.0},
        {"feature_scale": 1e-6, "reward_scale": 1e-4},
        {"wild_feature": 1e9},
        {"wild_reward": 1e9},
        {"wild_reward": -1e9},
        {"wild_feature": -1e9, "wild_reward": 1e9, "wild_round": 2},
    ],
)
def test_units_and_one_wild_value_change_the_regret_little(change):
    assert regret_with(**change) == pytest.approx(regret_with(), rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("per_arm", [False, True])
def test_no_seed_gives_up_exploring_on_the_wheel(per_arm):
    trace = nj.simulate(KEY, nj.NeuralUCB(None if per_arm else 5), nj.envs.Wheel(per_arm=per_arm), 3000, 4)
    uniform = 0.19 * (50 - (50 + 1.2 + 3) / 5) + 0.81 * 0.16
    assert trace.regret[:, 2000:].mean(axis=1).max() < 0.2 * uniform


@pytest.mark.slow
def test_the_jackpot_of_a_wheel_without_noise_is_found():
    trace = nj.simulate(KEY, nj.NeuralUCB(5), nj.envs.Wheel(noise=0), 3000, 4)
    assert trace.regret[:, 2000:].mean(axis=1).max() < 0.2 * 0.19 * 39


@pytest.mark.parametrize("kind", [nj.LinUCB, nj.NeuralUCB])
def test_a_batch_of_identical_contexts_spreads_over_the_arms(kind):
    agent, contexts = kind(4), np.ones((64, FEATURES))
    counts = np.bincount(agent.select_batch(KEY, agent.init(KEY, contexts[0]), contexts).action, minlength=4)
    assert counts.min() >= 2 and counts.max() <= 48


def test_a_slate_has_no_repeats_or_near_copies_and_runs_out_with_the_mask():
    agent, items = nj.LinUCB(regularization=0.1), np.float32([[1, 0], [0.99, 0], [0, 0.9], [0, 5]])
    slate = agent.select_top(KEY, agent.init(KEY, items), items, 4, np.array([True, True, True, False]))
    assert slate.action.tolist() == [0, 2, 1, -1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nj.LinUCB, nj.NeuralUCB])
def test_a_discount_finds_the_newly_best_arm(kind):
    agent = kind(4, discount=0.998)

    def batch(state, t):
        keys = jax.random.split(jax.random.fold_in(KEY, t), 3)
        contexts = jax.random.normal(keys[0], (64, FEATURES)).at[:, 0].set(1)
        actions = agent.select_batch(keys[1], state, contexts).action
        rewards = (actions == jnp.where(t < 60, 0, 2)) + 0.1 * jax.random.normal(keys[2], (64,))
        return agent.update_batch(state, contexts, actions, rewards), actions

    actions = jax.lax.scan(batch, agent.init(KEY, jnp.zeros(FEATURES)), jnp.arange(115))[1]
    assert np.mean(actions[55:60] == 0) > 0.8 and np.mean(actions[110:] == 2) > 0.8


def test_an_arm_left_unplayed_returns_to_the_prior():
    agent, x = nj.LinUCB(ARMS, discount=0.9, regularization=4), np.ones(FEATURES, "f")
    state = trained(agent, 30)
    for _ in range(20):
        state = agent.update_batch(state, np.tile(x, (500, 1)), np.zeros(500, int), np.ones(500))
    decision = agent.select(KEY, state, x)
    np.testing.assert_allclose([decision.mean[1], decision.bonus[1]], [0, np.sqrt(FEATURES / 4)], atol=1e-3)


def test_update_is_observe_and_then_train_when_due():
    agent = AGENTS["neural"]
    row = [column[0] for column in feedback(agent, 1)]
    early, due = trained(agent, 2), trained(agent, 3)
    assert_same(agent.update(early, *row).params, early.params)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6),
        agent.update(due, *row),
        agent.train(agent.observe(due, *row)),
    )
    assert_same(agent.train(due, 0), due)
    assert_same(agent.train(due, np.uint8(20)), agent.train(due, 20))
    assert_same(agent.train(trained(agent, 0)), trained(agent, 0))


def test_update_batch_runs_the_root_of_the_trainings_that_fell_due():
    agent, start = AGENTS["neural"], trained(AGENTS["neural"], 0)
    for rows, trainings in ((3, 0), (7, 1), (13, 2), (400, 10)):
        state = agent.update_batch(start, *feedback(agent, 400), np.arange(400) < rows)
        assert state.learner.trainer.tree.steps == trainings * agent.train_steps


@pytest.mark.slow
@pytest.mark.parametrize("learning_rate", [1e3, 1e30])
def test_a_training_that_diverges_is_undone_and_the_next_can_succeed(learning_rate):
    agent = nj.NeuralUCB(ARMS, optimizer=optax.sgd, **SMALL)
    state = trained(agent, 11)
    failed = agent.replace(learning_rate=learning_rate).train(state)
    assert (state.num_diverged, failed.num_diverged, agent.train(failed).num_diverged) == (0, 1, 1)
    assert_same(*((s.params, s.learner.trainer) for s in (failed, state)))


def test_a_surprise_counts_before_the_next_training():
    agent, x = AGENTS["neural"], np.ones(FEATURES, "f")
    state = trained(agent, 12)
    low, high = (agent.select(KEY, agent.observe(state, x, 1, reward), x).mean for reward in (0.0, 1.0))
    assert high[1] > low[1] + 0.05 and (high[::2] == low[::2]).all()
