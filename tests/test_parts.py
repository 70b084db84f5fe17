"""A user's covariance, bonus or agent gets what the built-in ones get, and settings mean what was given."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import neuralucb_jax as nj
from tests.helpers import AGENTS, ARMS, FEATURES, KEY, SMALL, assert_close, assert_same, feedback, trained

X = np.ones(FEATURES, "f")


class Matrix(nj.covariances.Covariance):
    """Z as the textbook has it."""

    total: jax.Array = None

    def init(self, example):
        return self.replace(total=jnp.zeros((example.size, example.size), example.dtype))

    def variance(self, features):
        g, z = features.flat(), self.total + self.regularization * jnp.eye(len(self.total))
        return jnp.sum(g @ jnp.linalg.inv(z) * g, axis=-1)

    def add(self, features):
        return self.replace(total=self.total + features.flat()[0].T @ features.flat()[0])


class Tally(nj.bonuses.Bonus):
    """Its width is a multiple of the summed errors."""

    scale: float = 1.0

    def init(self, key, example):
        return jnp.zeros(())

    def width(self, state, features, confidence):
        return jnp.full_like(confidence, self.scale * state)

    def update(self, state, features, error):
        return state + error


class Averages(struct.PyTreeNode):
    """Each arm's mean reward."""

    def init(self, key, context):
        return {"sums": jnp.zeros(ARMS), "counts": jnp.zeros(ARMS)}

    def select(self, key, state, context, mask=None):
        mean, bonus = state["sums"] / jnp.maximum(state["counts"], 1), 1 / jnp.sqrt(state["counts"] + 0.01)
        return nj.Decision(
            jnp.argmax(jnp.where(True if mask is None else mask, mean + bonus, -jnp.inf)), mean, bonus, 1.0
        )

    def update(self, state, context, action, reward):
        return {"sums": state["sums"].at[action].add(reward), "counts": state["counts"].at[action].add(1)}


@pytest.mark.slow
def test_a_covariance_of_ones_own_plays_as_the_built_in_one_that_it_equals(tmp_path):
    own, built_in = (nj.NeuralUCB(ARMS, covariance=form, **SMALL) for form in (Matrix(), "full"))
    contexts, actions, rewards = feedback(own, 12)
    rewards[3] = np.nan

    @jax.jit
    def play(agent):
        state = agent.update_batch(agent.init(KEY, X), contexts, actions, rewards, np.arange(12) != 5)
        return state, (
            agent.select_batch(KEY, state, contexts, np.arange(ARMS) > 0),
            agent.select_top(KEY, state, X, 2),
        )

    state, decisions = play(own)
    assert_close(decisions, play(built_in)[1])
    nj.save(tmp_path / "state.npz", state)
    assert_same(nj.load(tmp_path / "state.npz", own.init(KEY, X)), state)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: nj.NeuralUCB(covariance=Matrix(), discount=0.9), "Matrix must define faded"),
        (lambda: nj.NeuralUCB(covariance=Matrix(jnp.ones(2))), "must hold no arrays"),
        (lambda: nj.NeuralUCB(ARMS, covariance=Matrix(), radius=nj.ConfidenceRadius()).init(KEY, X), "log_det"),
        (lambda: nj.NeuralUCB(bonus=Tally), "must be an instance"),
        (lambda: nj.NeuralUCB(ARMS, bonus=Tally()).select(KEY, nj.NeuralUCB(ARMS).init(KEY, X), X), "bonus=Confidence"),
        (lambda: nj.Blend((nj.LinUCB,)), "must be an agent"),
        (
            lambda: (blend := nj.Blend((Averages(),))).select(KEY, blend.init(KEY, X[None]), X[None]),
            "give it a num_arms",
        ),
        (lambda: nj.LinUCB().init(KEY, None), "Pass num_arms"),
        (lambda: nj.LinUCB(2).select(KEY, nj.LinUCB(2).init(KEY, X[:1]), None), "no context"),
        (lambda: nj.NeuralUCB.authors(normalize=True), "scripts have normalize=False"),
    ],
)
def test_a_part_that_does_not_fit_is_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_a_bonus_keeps_its_state_and_sees_only_the_rows_that_count(tmp_path):
    agent = nj.NeuralUCB(ARMS, bonus=Tally(3.0), exploration=2, normalize=False, **SMALL | {"train_steps": 0})
    (contexts, actions, rewards), start = feedback(agent, 12), agent.init(KEY, X)
    means = jax.vmap(agent.select, (None, None, 0))(KEY, start, contexts).mean[np.arange(12), actions]
    errors = np.delete(rewards - means, [3, 5])
    rewards[3] = np.nan
    nj.save(tmp_path / "state.npz", agent.observe_batch(start, contexts, actions, rewards, np.arange(12) != 5))
    assert_close(agent.select(KEY, nj.load(tmp_path / "state.npz", start), X).bonus, np.full(ARMS, 6 * errors.sum()))


@pytest.mark.parametrize("context", [X, None], ids=["context", "none"])
def test_a_blend_takes_an_agent_of_ones_own(context, tmp_path):
    blend, (_, actions, noise) = (
        nj.Blend((Averages(), nj.LinUCB(ARMS, regularization=1e4))),
        feedback(AGENTS["lin"], 90),
    )
    contexts, rewards = context if context is None else np.tile(context, (90, 1)), actions + noise
    state = blend.update_batch(start := blend.init(KEY, context), contexts, actions, rewards, np.arange(90) > 0)
    nj.save(tmp_path / "state.npz", state)
    state = nj.load(tmp_path / "state.npz", start)
    assert state.params[0]["counts"].tolist() == np.bincount(actions[1:]).tolist()
    assert_close(
        blend.select(KEY, state, context).mean, np.bincount(actions[1:], rewards[1:]) / np.bincount(actions[1:])
    )


def test_a_blend_calls_the_methods_that_a_member_overrides():
    class Doubling(nj.LinUCB):
        def update(self, state, context, action, reward):
            return super().update(state, context, action, 2 * reward)

    plain, doubled = trained(nj.Blend((nj.LinUCB(), Doubling()))).params
    assert_close(doubled.params, 2 * plain)


@pytest.mark.parametrize(
    "kind", [Averages, type("Plain", (), {m: vars(Averages)[m] for m in ("init", "select", "update")})]
)
def test_a_policy_takes_an_agent_of_ones_own(kind, tmp_path):
    policy, choices = nj.Policy(["a", "b", "c"], {"x": 1.0}, agent=(agent := kind()), epsilon=0.3), []
    for _ in range(150):
        choices.append(choice := policy.select({"x": 2.0}, ["a", "b"]))
        policy.update(choice, 5.0 * (choice.arm == "b"))
    assert {(c.arm, round(c.propensity, 3)) for c in choices[20:]} == {("a", 0.15), ("b", 0.85)}
    policy.save(tmp_path / "policy.npz")
    counts = [sum(choice.arm == arm for choice in choices) for arm in "abc"]
    assert nj.Policy.load(tmp_path / "policy.npz", agent).state["counts"].tolist() == counts and 10 < counts[0] < 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "normalize", "calibrate"), [(nj.NeuralUCB, True, False), (nj.Auto, False, True), (nj.Auto, False, False)]
)
def test_standardising_and_calibration_are_separate(kind, normalize, calibrate):
    agent = kind(ARMS, normalize=normalize, calibrate=calibrate, network=nj.networks.MLP((8,), num_outputs=ARMS))
    x, actions, noise = feedback(agent, 1500)
    rewards = 0.1 * (2 + actions * x[:, 0] + noise)
    state = nj.offline.warm_start(agent, agent.init(KEY, X), x, actions, rewards)
    truth = 0.1 * (2.5 + np.arange(ARMS))
    assert_close(agent.select(KEY, state, X).mean, truth, 0.03)
    params = state.params[1] if kind is nj.Auto else state.params
    assert np.allclose(agent.network.apply(params, X), truth, atol=0.05) != normalize
    assert (np.ravel(agent.diagnose(state)["penalty"])[-1] == 1) != calibrate
    assert np.isclose(state.gamma, rewards.std() if normalize else 1, rtol=0.1) != calibrate


@pytest.mark.slow
def test_auto_gives_its_network_the_settings_of_one():
    agent = nj.Auto(ARMS, covariance="diagonal", **SMALL)
    state, alone = trained(agent), trained(nj.NeuralUCB(ARMS, covariance="diagonal", **SMALL))
    assert_close((state.params[1], state.covariance[1]), (alone.params, alone.covariance))


def test_replacing_a_setting_equals_building_with_it():
    for changes in ({"loss": "logistic"}, {"covariance": "full"}, {"covariance": nj.covariances.Dual(50)}):
        assert nj.NeuralUCB(ARMS).replace(discount=0.9).replace(**changes) == nj.NeuralUCB(
            ARMS, discount=0.9, **changes
        )
    usual = nj.NeuralUCB().exploration
    assert nj.NeuralUCB(covariance="full").exploration != usual
    assert nj.NeuralUCB(exploration=usual).replace(covariance="full").exploration == usual
    policy = nj.Policy(["a", "b"], agent=lambda arms: nj.NeuralUCB(arms, regularization=0.25, exploration=usual))
    assert (policy.agent.regularization, policy.agent.exploration) == (0.25, usual)


class Deep(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(ARMS)(nn.relu(nn.Dense(64)(nn.relu(nn.Dense(64)(x)))))


@pytest.mark.slow
@pytest.mark.parametrize("network", [nj.networks.MLP(), Deep()], ids=["default", "own"])
def test_while_all_rewards_are_zero_a_new_context_is_more_uncertain(network):
    agent, rng = nj.NeuralUCB(ARMS, network=network), np.random.default_rng(0)
    x = np.float32(rng.normal(size=(4000, 9)) * (np.arange(9) < 8))
    state = nj.offline.warm_start(agent, agent.init(KEY, x[0]), x, rng.integers(ARMS, size=4000), np.zeros(4000))
    seen, shifted, awake = (
        jax.vmap(agent.uncertainty, (None, 0))(state, x[:200] + np.float32(shift)).mean()
        for shift in (0, 3 * (np.arange(9) < 2), 5 * (np.arange(9) == 8))
    )
    assert shifted > 1.5 * seen and awake > 1.5 * seen


@pytest.mark.slow
def test_frames_are_stored_in_their_own_dtype_and_learned_from_as_floats_are(tmp_path):
    agent, frames = AGENTS["neural"], np.random.default_rng(0).integers(256, size=(30, FEATURES), dtype=np.uint8)
    narrow, wide = (
        agent.update_batch(agent.init(KEY, x[0]), x, *feedback(agent, 30)[1:]) for x in (frames, np.float32(frames))
    )
    assert_close(agent.select(KEY, narrow, frames[0] / 2), agent.select(KEY, wide, frames[0] / 2), 1e-5)
    nj.save(tmp_path / "wide.npz", wide)
    assert_same(nj.load(tmp_path / "wide.npz", narrow).learner.replay, narrow.learner.replay)
    with pytest.raises(ValueError, match="stores it as uint8"):
        agent.update(narrow, X / 2, 0, 1.0)
    atari = jax.eval_shape(nj.NeuralUCB(ARMS).init, KEY, np.zeros((84, 84, 4), np.uint8))
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(atari)) < 0.6e9


def test_a_state_shows_as_a_short_summary():
    state = trained(AGENTS["neural"])
    assert repr(state).startswith("<State of NeuralUCB") and "num_observations=10" in repr(state)
    others = (
        jax.eval_shape(lambda: state),
        jax.tree.map(lambda x: np.stack([x, x]), state),
        jax.tree.map(np.shape, state),
    )
    assert all(len(repr(each)) < 120 for each in (state, *others))


class Coins(nj.envs.Environment):
    num_arms = ARMS

    def draw(self, key, instance, t):
        rates = jnp.array([0.2, 0.7, 0.4])
        return nj.envs.Round(None, rates, jax.random.bernoulli(key, rates))


@pytest.mark.quick("LinUCB")
@pytest.mark.parametrize("kind", [nj.LinUCB, nj.Auto])
def test_none_is_the_context_of_a_plain_bandit(kind):
    agent = kind(ARMS)
    state, trace = nj.rollout(KEY, agent, Coins(), 1000)
    assert np.mean(trace.actions[-300:] == 1) > 0.85
    assert agent.select(KEY, state, None).mean[1] == pytest.approx(0.7, abs=0.05)
    assert agent.select_batch(KEY, state, None, np.eye(ARMS, dtype=bool)).action.tolist() == [0, 1, 2]
    warm = nj.offline.warm_start(agent, agent.init(KEY, None), None, np.arange(300) % ARMS, np.arange(300) % ARMS)
    assert_close(agent.select(KEY, warm, None).mean, np.arange(ARMS), 0.1)
