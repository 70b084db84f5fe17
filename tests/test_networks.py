"""Pretrained and partly frozen networks, and users' optimisers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import neuralucb_jax as nj
from tests.helpers import ARMS, FEATURES, KEY, SMALL, as_record, assert_close, assert_same, blobs, equations, import_nnx

X, WIDTH = np.ones(FEATURES, "f"), 13


class Network(nn.Module):
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(WIDTH, name="encoder", dtype=self.dtype, param_dtype=self.dtype)(x)
        x = nn.Dropout(0.5, deterministic=True)(nn.tanh(nn.BatchNorm(use_running_average=True)(x)))
        return nn.Dense(ARMS, name="head", dtype=self.dtype, param_dtype=self.dtype)(x)


def pretrained(network):
    return jax.tree.map(lambda x: x + 0.125, network.init(KEY, X))


def play(agent, rounds=400, **options):
    state, trace = nj.rollout(KEY, agent, blobs(), rounds, **options)
    assert state.num_diverged == 0
    return state, trace.rewards[rounds // 2 :].mean()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_head_learns_while_all_else_stays_the_same_bit_for_bit(dtype, tmp_path):
    agent, variables = nj.NeuralUCB(ARMS, network=Network(dtype), trainable=["head"]), pretrained(Network(dtype))
    state, right = play(agent, variables=variables)
    assert right > 0.75
    nj.save(tmp_path / "state", state)
    params = nj.load(tmp_path / "state", jax.eval_shape(agent.init, KEY, X)).params
    del params["params"]["head"], variables["params"]["head"]
    assert_same(params, variables)


@pytest.mark.parametrize("covariance", ["auto", "full"])
def test_frozen_layers_have_no_place_in_z_the_optimiser_or_a_backward_pass(covariance):
    agent = nj.NeuralUCB(ARMS, network=Network(), trainable="head", covariance=covariance)
    state = jax.eval_shape(agent.init, KEY, X)
    assert jax.eval_shape(agent.gradients, state, X).shape == (ARMS, ARMS * (WIDTH + 1))
    assert [leaf.shape for leaf in jax.tree.leaves(state)].count((FEATURES, WIDTH)) == 1
    products = [e for e in equations(jax.make_jaxpr(agent.train)(state)) if e.primitive.name == "dot_general"]
    results = {tuple(sorted(e.outvars[0].aval.shape)) for e in products}
    assert (ARMS, WIDTH) in results and (FEATURES, WIDTH) not in results


def test_frozen_weights_keep_the_dtype_that_the_network_insists_on():
    def init(key, x):
        return {"scale": jnp.ones(FEATURES, jnp.bfloat16), "head": jnp.zeros((FEATURES, ARMS))}

    agent = nj.NeuralUCB(ARMS, network=(init, lambda p, x: jax.lax.mul(x.astype(jnp.bfloat16), p["scale"]) @ p["head"]))
    assert jax.eval_shape(agent.replace(trainable="head").init, KEY, X).params["scale"].dtype == jnp.bfloat16


def test_simulate_passes_the_variables_on():
    agent = nj.NeuralUCB(ARMS, network=nn.Dense(ARMS), train_steps=0, normalize=False, exploration=0)
    variables = {"params": {"kernel": np.eye(FEATURES, ARMS), "bias": np.zeros(ARMS)}}
    assert nj.simulate(KEY, agent, blobs(), 100, 2, variables=variables).rewards.mean() > 0.85


def test_the_penalty_pulls_toward_the_pretrained_weights():
    variables = {"params": {"kernel": np.ones((FEATURES, ARMS), "f"), "bias": np.zeros(ARMS, "f")}}
    agent, x = nj.NeuralUCB(ARMS, network=nn.Dense(ARMS), normalize=False), np.eye(FEATURES)[0]
    state = agent.train(agent.observe(agent.init(KEY, x, variables=variables), x, 0, 5.0), 2000)
    # Under the penalty, the row's error of 4 moves the one weight and the one bias that it touches.
    assert state.params["params"]["kernel"][0, 0] > 1.5
    assert_same(state.params["params"]["kernel"][1:], variables["params"]["kernel"][1:])


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["Dense_0", "Dense_1"])
def test_what_an_optax_mask_freezes_stays_the_same_bit_for_bit(frozen):
    def optimizer(rate):
        labels = {"params": {name: name == frozen for name in ("Dense_0", "Dense_1")}}
        return optax.multi_transform({False: optax.adam(rate), True: optax.set_to_zero()}, labels)

    agent, env = nj.NeuralUCB(ARMS, optimizer=optimizer), blobs()
    env = nj.envs.Table(as_record(env.features), np.eye(ARMS)[env.labels])
    start = agent.init(KEY, as_record(X))
    end = nj.rollout(KEY, agent, env, 300, state=start)[0]
    is_same = jax.tree.map(lambda a, b: bool((a == b).all()), start.params, end.params)
    assert [set(layer.values()) == {name == frozen} for name, layer in is_same["params"].items()] == [True, True]
    assert is_same["embeddings"][1] == (frozen == "Dense_0")


SCHEDULE = optax.warmup_cosine_decay_schedule(0, 0.01, warmup_steps=8, decay_steps=120)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"learning_rate": SCHEDULE}, {"optimizer": lambda _: optax.adam(SCHEDULE)}])
def test_a_schedule_warms_up_and_once_it_is_0_nothing_moves(settings):
    agent = nj.NeuralUCB(ARMS, **settings)
    state, right = play(agent, state=agent.init(KEY, X))
    assert right > 0.8
    assert_same(play(agent, state=state)[0].params, state.params)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(lambda rate: optax.polyak_sgd(0.3), id="polyak"),
        pytest.param(lambda rate: optax.lbfgs(), id="lbfgs"),
    ],
)
def test_an_optimiser_that_needs_the_loss_gets_it(optimizer):
    assert play(nj.NeuralUCB(ARMS, network=SMALL["network"], optimizer=optimizer))[1] > 0.75


@pytest.mark.slow
def test_an_nnx_module_with_batch_statistics_random_streams_and_an_rnn_runs_in_inference_mode():
    nnx = import_nnx()

    class Reader(nnx.Module):
        def __init__(self, rngs):
            self.rnn, self.norm = nnx.RNN(nnx.GRUCell(2, 8, rngs=rngs)), nnx.BatchNorm(8, rngs=rngs)
            self.dropout, self.head = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, ARMS, rngs=rngs)

        def __call__(self, x):
            return self.head(self.dropout(self.norm(self.rnn(x.reshape(1, 2, 2))[:, -1])))

    module = Reader(nnx.Rngs(7))
    module.norm.mean[...] += 0.25
    agent = nj.NeuralUCB(ARMS, network=Reader, normalize=False, exploration=1.5)
    start = agent.init(KEY, X, variables=nnx.state(module))
    module.eval()
    wrapping = agent.replace(network=lambda rngs: module)
    assert_close(wrapping.select(KEY, wrapping.init(KEY, X), X).mean, module(X)[0])
    assert_close(agent.select(KEY, start, X).mean, module(X)[0])
    state, right = play(agent, 1000, state=start)
    assert right > 0.8 and state.params["norm"]["mean"].tolist() == [0.25] * 8


@pytest.mark.parametrize("precision", [None, "high"])
def test_a_network_runs_at_the_callers_precision_and_z_at_the_highest(precision):
    agent = nj.NeuralUCB(ARMS, network=Network())
    with jax.default_matmul_precision(precision):
        program = jax.make_jaxpr(lambda key: nj.rollout(key, agent, blobs(), 20))(KEY)
    found = {True: set(), False: set()}
    for product in (e for e in equations(program) if e.primitive.name == "dot_general"):
        sizes = {size for v in (*product.invars, *product.outvars) for size in v.aval.shape}
        if sizes & {WIDTH, WIDTH + 1}:  # Z's blocks have one more column than the hidden layer
            found[WIDTH + 1 in sizes].add(product.params["precision"])
    assert found[True] == {(jax.lax.Precision.HIGHEST,) * 2}
    assert found[False] == {precision and (jax.lax.Precision.HIGH,) * 2}


@pytest.mark.slow
def test_an_activation_may_call_a_flax_module():
    network = nj.networks.MLP((16,), lambda x: nn.LayerNorm(use_bias=False, use_scale=False)(nn.relu(x)))
    assert play(nj.NeuralUCB(ARMS, network=network))[1] > 0.75
