"""Mistakes that can be known before running raise ValueError, with the cause."""

import functools
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest

import neuralucb_jax as nj
from neuralucb_jax._core.machine import require
from tests.helpers import KEY, assert_same, blobs, import_nnx

X, LIN = np.ones(4), nj.LinUCB(3)


def state():
    return LIN.init(KEY, X)


def with_nnx(make):
    return with_network(make(import_nnx()))


def with_network(network, **settings):
    return nj.NeuralUCB(3, network=network, **settings).init(KEY, X)


MISTAKES = {
    "regularization must be a number in": lambda: nj.LinUCB(regularization=0),
    "exploration must be": lambda: LIN.replace(exploration=np.nan),
    "discount must be": lambda: nj.NeuralUCB(discount=1.1),
    "num_arms must be a whole number": lambda: nj.NeuralUCB(2.5),
    r"exploration has shape \(3,\).*sweep": lambda: LIN.replace(exploration=[0, 1, 2]).select(KEY, state(), X),
    "rule.epsilon has shape": lambda: LIN.replace(rule=nj.rules.UCB([0, 1])).init(KEY, X),
    "paper has no NeuralTS": lambda: nj.NeuralTS.paper(20, 2),
    "classes has 1 labels": lambda: nj.envs.Classification([[1.0], [2.0]], [0, 1], classes=["a"]),
    "contexts must hold numbers": lambda: nj.offline.warm_start(LIN, state(), [["a"] * 4], [0], [1]),
    r"jax.random.key\(0\).*int32": lambda: LIN.init(0, X),
    "key must be one key.*of type int": lambda: nj.simulate(0, LIN, blobs(), 5),
    "come first.*State": lambda: LIN.select(state(), KEY, X),
    r"float32 of shape \(4,\). Check the arguments' order": lambda: LIN.update(X, state(), 0, 1),
    "Pass decision.action": lambda: LIN.update(state(), X, LIN.select(KEY, state(), X), 1),
    "A Series must hold numbers": lambda: LIN.select(KEY, state(), pd.Series([1, 2, 3, "Bern"])),
    "no setting 'explore'": lambda: LIN.replace(explore=1),
    "covariance must be one of": lambda: nj.NeuralUCB(covariance="exact"),
    "loss must be one of": lambda: nj.NeuralUCB(loss="hinge"),
    "normalize must be True or False": lambda: nj.NeuralUCB(normalize="no"),
    "optax.sgd, and not": lambda: nj.NeuralUCB(optimizer=optax.sgd(0.1)),
    "rule must be an instance": lambda: nj.LinUCB(rule=nj.rules.Thompson),
    "epsilon must be": lambda: nj.rules.UCB(2),
    "failure_probability must be": lambda: nj.ConfidenceRadius(failure_probability=0),
    "width must be even": lambda: nj.NeuralUCB.paper(5, 2),
    "needs ηmλ < 1": lambda: nj.NeuralUCB.paper(20, 2, learning_rate=0.1, optimization_term=True),
    'use covariance="dual"': lambda: nj.NeuralUCB(10, covariance="full").init(KEY, np.ones(7840)),
    "smaller buffer_size": lambda: nj.NeuralUCB(10, buffer_size=10**9).init(KEY, np.ones(7840)),
    "pass num_arms": lambda: nj.LinUCB().init(KEY, X),
    r"has shape \(5,\), but this state needs \[4\]": lambda: LIN.select(KEY, state(), np.ones(5)),
    "mask is .* must be booleans": lambda: LIN.select(KEY, state(), X, np.ones(3)),
    "action must be an integer": lambda: LIN.update(state(), X, 1.0, 1),
    "use update_batch": lambda: LIN.update(state(), X, 1, np.ones(2)),
    "real numbers": lambda: LIN.select(KEY, state(), X * 1j),
    "made with agent=LinUCB": lambda: nj.NeuralUCB(3).select(KEY, state(), X),
    "made with num_arms=3": lambda: nj.LinUCB(4).select(KEY, state(), X),
    "made with optimizer.b1=0.7, but this agent has optimizer.b1=not set": lambda: nj.NeuralUCB(
        3, optimizer=functools.partial(optax.adam, b2=0.5)
    ).select(KEY, with_network(nj.networks.MLP()), X),
    "optimization_constant has shape": lambda: nj.NeuralUCB.paper(2, 2, optimization_constant=[1, 2]).init(
        KEY, X[None]
    ),
    "use jax.vmap": lambda: LIN.select(KEY, jax.tree.map(lambda x: x[None], state()), X),
    "num_steps must be": lambda: nj.NeuralUCB(3).train(with_network(nj.networks.MLP()), 1.5),
    "one number for each of 3 arms": lambda: with_network(nn.Dense(2)),
    "changes its variables.*use_running_average": lambda: with_network(
        nn.Sequential((nn.BatchNorm(False), nn.Dense(3)))
    ),
    "random numbers.*Dropout": lambda: with_network(nn.Sequential((nn.Dropout(0.5, deterministic=False), nn.Dense(3)))),
    "trainable names 'Dense'.*Dense_0, Dense_1": lambda: nj.NeuralUCB(3, trainable=["Dense"]).init(KEY, X),
    "trainable must be None or a list": lambda: nj.NeuralUCB(trainable=[]),
    r"params/kernel is of shape \(5, 3\) in `variables`": lambda: nj.NeuralUCB(3, network=nn.Dense(3)).init(
        KEY, X, variables=nn.Dense(3).init(KEY, np.ones(5))
    ),
    "LinUCB has no network": lambda: LIN.init(KEY, X, variables={}),
    "Pass state or variables": lambda: nj.rollout(KEY, LIN, blobs(), 5, state=state(), variables={}),
    "pass that as learning_rate=": lambda: nj.NeuralUCB(
        3, optimizer=lambda rate: optax.adam(optax.warmup_cosine_decay_schedule(0, rate, 5, 10))
    ).init(KEY, X),
    "schedule's first rate": lambda: nj.NeuralUCB(
        3, optimizer=optax.inject_hyperparams(optax.sgd), learning_rate=optax.linear_schedule(0, 1, 5)
    ).init(KEY, X),
    "needs more.*value": lambda: jax.eval_shape(
        (agent := nj.NeuralUCB.paper(2, 2, optimizer=optax.polyak_sgd)).train, agent.init(KEY, X[None])
    ),
    "index must be whole numbers": lambda: nj.Category(1.5, size=3),
    "size must be": lambda: nj.Category(0, size=0),
    "given 'DE'.*Category": lambda: LIN.init(KEY, {"country": "DE"}),
    "needs an agent without num_arms": lambda: LIN.init(KEY, nj.Candidates(X, X)),
    "no array for the arms": lambda: nj.LinUCB().init(KEY, nj.Candidates(X, {})),
    r"arms/b has shape \(2,\), but this state needs \[4\]": lambda: nj.LinUCB().init(
        KEY, nj.Candidates(X, {"a": X, "b": X[:2]})
    ),
    r"user has shape \(\).*Candidates": lambda: nj.LinUCB().init(KEY, {"price": X, "user": 1.0}),
    r"has the fields b\[4\], but this state needs the fields a\[4\]": lambda: LIN.select(
        KEY, LIN.init(KEY, {"a": X}), {"b": X}
    ),
    "of 4 values.*of 3 values": lambda: LIN.select(KEY, LIN.init(KEY, nj.Category(0, 3)), nj.Category(0, 4)),
    "50,000 values of id.*Use Auto": lambda: LIN.init(KEY, {"id": nj.Category(0, 50_000)}),
    r"context id in row 1 is 3.*from 0 to 2": lambda: nj.offline.evaluate(
        LIN, LIN.init(KEY, {"id": nj.Category(0, 3)}), {"id": nj.Category([0, 3], 3)}, [0, 0], [1, 1], [1, 1]
    ),
    "has no num_arms": lambda: nj.LinUCB().add_arms(nj.LinUCB().init(KEY, X[None]), 1),
    "An arm must be a whole number from 0 to 2": lambda: LIN.drop_arms(state(), [3]),
    "drop all 3 arms": lambda: LIN.drop_arms(state(), [0, 1, 2]),
    "fixed number of outputs.*Candidates": lambda: nj.NeuralUCB(3, network=nn.Dense(3)).add_arms(
        with_network(nn.Dense(3)), 1
    ),
    "In kernel form.*mask": lambda: nj.KernelUCB(3).add_arms(nj.KernelUCB(3).init(KEY, X), 1),
    "function from nnx.Rngs": lambda: with_nnx(lambda nnx: nnx.Linear(4, 3, rngs=nnx.Rngs(0))),
    "does not end in a dense layer": lambda: with_network(
        (lambda k, x: np.ones((4, 2, 3)), lambda p, x: x @ p[:, 0]), covariance="last_layer"
    ),
    "environment has 3 arms": lambda: nj.rollout(KEY, nj.LinUCB(4), blobs(), 5),
    "agent must be a pytree": lambda: nj.rollout(KEY, nj.LinUCB, blobs(), 5),
    "num_rounds must be": lambda: nj.simulate(KEY, LIN, blobs(), 0),
    "'train_every'.*is static": lambda: nj.simulate(KEY, nj.NeuralUCB(3), blobs(), 5, sweep={"train_every": [1]}),
    "regularization must be": lambda: nj.simulate(KEY, LIN, blobs(), 5, sweep={"regularization": [1, 0]}),
    r"features\[1\] holds a NaN": lambda: nj.envs.Classification([[1.0], [np.nan]], [0, 1]),
    r"rewards\[1\] holds a NaN": lambda: nj.envs.Table([[1], [2]], [[1], [2]], [[1], [np.inf]]),
    r"expected_rewards \(2,\) and": lambda: nj.envs.Table([[1], [2]], [1, 2]),
    "members must be a tuple": lambda: nj.Blend(LIN),
    "same num_arms": lambda: nj.Blend((LIN, nj.LinUCB())),
    "same train_every": lambda: nj.Blend((nj.Auto(3), nj.NeuralUCB(3, train_every=5))),
    "must be an agent, with the methods": lambda: nj.Blend([type("Own", (nj.LinUCB,), {"select": None})()]),
    "made with members.0.agent=LinUCB": lambda: nj.Blend([nj.KernelUCB(3)]).select(
        KEY, nj.Blend([LIN]).init(KEY, X), X
    ),
    "no single vector": lambda: nj.Blend([LIN]).gradients(nj.Blend([LIN]).init(KEY, X), X),
    "function must be one of": lambda: nj.envs.Synthetic("cubic"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_a_data_frame_and_a_raw_key_are_no_mistake():
    frame = pd.DataFrame({"a": [1.5, 2], "b": [True, False], "c": [3, 4], "d": [0, 1]})
    x, raw = np.float32([[1.5, 1, 3, 0], [2, 0, 4, 1]]), jax.random.PRNGKey(0)
    assert_same(LIN.select(raw, state(), frame.iloc[0]), LIN.select(KEY, state(), x[0]))
    assert_same(
        LIN.update_batch(state(), frame, frame["d"], rewards=frame["a"]),
        LIN.update_batch(state(), x, np.arange(2), x[:, 0]),
    )


def test_a_missing_extra_says_how_to_install_it():
    with pytest.raises(ImportError, match=r'pip install ".\[files\]"'):
        require("no_such_package", "files")


def test_a_flax_that_cannot_import_nnx_says_which_versions_to_install(monkeypatch):
    monkeypatch.delattr("flax.nnx", raising=False)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(ImportError, match=r"cannot import NNX beside jax .*jax==0\.12\.1"):
        nj.NeuralUCB(2, network=lambda rngs: None).init(KEY, np.ones(2))
