import gzip
import json
import time
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import struct

import neuralucb_jax as nj
from neuralucb_jax.checkpoints.archive import VERSION, read
from neuralucb_jax.learners.mixture import TEMPERATURE
from tests.helpers import (
    AGENTS,
    ARMS,
    FEATURES,
    KEY,
    ROOT,
    SMALL,
    assert_close,
    assert_same,
    feedback,
    import_nnx,
    python,
    shaped,
    taught,
    trained,
)
from tests.saved import SAVED, nest

AGENT, FOLDERS = AGENTS["neural"], ROOT / "tests" / "checkpoints"
DECISIONS = {int(path.parent.name): json.loads(path.read_text()) for path in sorted(FOLDERS.glob("*/decisions.json"))}


@pytest.fixture
def path(tmp_path):
    nj.save(tmp_path / "state", trained(AGENT))
    return tmp_path / "state"


def unpacked(name, tmp_path, version=1):
    """Returns the path of a saved file. Never write those again: they stand for what users have saved."""
    if (plain := FOLDERS / str(version) / f"{name}.npz").exists():
        return plain
    (tmp_path / name).write_bytes(gzip.decompress(plain.with_suffix(".npz.gz").read_bytes()))
    return tmp_path / name


def is_calibrated(agent):
    return any(map(is_calibrated, getattr(agent, "members", ()))) or getattr(agent, "normalize", False)


@pytest.mark.quick(
    "[1234]-(lin|lin-ts-discount|kernel-rbf|neural|paper|auto)",
    "2-default-auto",
)
@pytest.mark.parametrize(("version", "name"), [(v, name) for name in SAVED for v in DECISIONS if name in DECISIONS[v]])
def test_a_file_of_any_format_opens_decides_as_it_did_and_goes_on_learning(version, name, tmp_path):
    if name == "nnx":
        import_nnx()
    agent, expected = SAVED[name], DECISIONS[version][name]
    context, rounds = shaped(agent, np.float32(expected["context"])), expected.get("rounds", 10)
    state = nj.load(unpacked(name, tmp_path, version), like=jax.eval_shape(agent.init, KEY, context))
    before = agent.select(KEY, state, context)
    assert state.num_observations == rounds
    if (version, name) == (2, "default-blend"):  # its weights lagged behind its errors, which now set them at once
        weights, own = read(unpacked(name, tmp_path, 2))[1]["mean/record/weights"].array, state.learner
        errors = own.errors.min() * (1 + TEMPERATURE * np.log(weights.max() / weights) / own.total)
        before = agent.select(KEY, state.replace(learner=own.replace(errors=errors)), context)
    assert_close(before.mean.tolist(), expected["mean"])
    if version == 1 and name.startswith("skip"):  # its Z is rebuilt for both branches, from its rows
        contexts, actions, _ = feedback(agent, rounds)
        every = np.asarray(jax.vmap(agent.gradients, (None, 0))(state, np.stack([*contexts, context])), float)
        g, z = every[np.arange(rounds), actions], state.covariance.regularization * np.eye(9 + 5)
        widths = np.sqrt(np.sum(every[-1] @ np.linalg.inv(z + g.T @ g) * every[-1], axis=1))
        assert_close(before.bonus, agent.exploration * state.gamma * widths)
    elif version < 3 and is_calibrated(agent):  # its default exploration may have changed
        ratios = np.add(before.bonus, 1e-6) / np.add(expected["bonus"], 1e-6)
        assert ((ratios > 0.4) & (ratios < 3)).all()
        if agent.num_arms and getattr(agent, "loss", None) == "squared" and not hasattr(agent, "form"):
            assert_close(ratios, ratios[0], 0.01)  # all arms share one factor, so Z must be the same
    else:
        assert_close(before.bonus.tolist(), expected["bonus"])

    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    if name in AGENTS or name in ("default-auto", "skip-discount"):  # the others have the same parts in other sizes
        state = taught(agent, state, context, 150)
        assert (state.num_observations, state.num_rejected, state.num_diverged) == (rounds + 150, 0, 0)


@pytest.mark.parametrize(("name", "rows"), [("neural", 10), ("ntk-full", 10), ("nnx", 45)])
def test_a_format_1_buffer_keeps_its_rows_in_order(name, rows, tmp_path):
    if name == "nnx":
        import_nnx()
    agent, (contexts, actions, rewards) = SAVED[name], feedback(SAVED[name], rows)
    replay = nj.load(unpacked(name, tmp_path), jax.eval_shape(agent.init, KEY, contexts[0])).learner.replay
    ages, played = np.arange(min(rows, 16)), contexts if agent.num_arms else contexts[np.arange(rows), actions]
    assert replay.stored == replay.weights.sum() == replay.importance(ages).sum() == len(ages)
    assert_close(replay.take(ages)[:3:2], (played[::-1][ages], rewards[::-1][ages]), 0)


@pytest.mark.slow
def test_a_file_with_the_former_default_width_keeps_its_weights_and_can_be_saved_again(tmp_path):
    agent, x = SAVED["default-auto"], np.ones(FEATURES, "f")
    like, old = agent.init(KEY, x), unpacked("default-auto", tmp_path, 2)
    state, saved = nj.load(old, like), read(old)[1]
    for name, layer in state.params[1]["params"].items():
        assert_same(dict(layer), {part: saved[f"params/1/params/{name}/{part}"].array for part in layer})
    more, state = agent.add_arms(agent.update(state, x, 0, 1.0))
    nj.save(tmp_path / "again", state)
    assert_same(nj.load(tmp_path / "again", more.init(KEY, x)), state)
    assert state.params[1]["params"]["Dense_0"]["bias"].shape != like.params[1]["params"]["Dense_0"]["bias"].shape


def test_a_file_without_counts_of_flags_takes_no_flag_for_new(tmp_path):
    agent = SAVED["default-neural"]
    state = nj.load(unpacked("default-neural", tmp_path, 3), jax.eval_shape(agent.init, KEY, np.ones(FEATURES, "f")))
    assert (state.learner.flags.counts == 45).all() and (state.learner.flags.totals == 45).all()


def test_the_current_format_has_a_file_for_every_agent_and_every_file_has_its_agent():
    assert DECISIONS[VERSION].keys() == SAVED.keys() == set().union(*DECISIONS.values())


@pytest.mark.parametrize("version", [1, 2])
def test_states_within_a_users_pytree_of_an_older_format_open(version, tmp_path):
    like = nest(trained(AGENTS["lin"], 0), trained(AGENT, 0))
    found, x = nj.load(unpacked("nested", tmp_path, version), like), np.ones(FEATURES, "f")
    lin, stacked = found["bandits"]
    assert found["step"] == 2**40
    assert_same(found["z"], lin.covariance)
    for name, state in (("lin", lin), ("neural", jax.tree.map(lambda leaf: leaf[1], stacked))):
        alone = nj.load(unpacked(name, tmp_path), trained(AGENTS[name], 0))
        if version == 2 and name == "neural":
            assert state.num_observations == 10 and np.isfinite(AGENT.select(KEY, state, x).bonus).all()
            continue
        assert_close(*(AGENTS[name].select(KEY, one, x) for one in (state, alone)))


def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(path):
    unbroken, resumed = trained(AGENT), nj.load(path, like=trained(AGENT, 0, seed=7))
    for row in zip(*feedback(AGENT, 20, seed=1), strict=True):
        unbroken, resumed = AGENT.update(unbroken, *row), AGENT.update(resumed, *row)
    assert_same(resumed, unbroken)


def test_a_state_round_trips_through_orbax(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", trained(AGENT))
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "orbax", trained(AGENT, 0)), trained(AGENT))


def test_a_truncated_or_altered_file_is_refused(path):
    whole, like = path.read_bytes(), trained(AGENT, 0)
    weights = whole.index(np.asarray(jax.tree.leaves(trained(AGENT).params)[1]).tobytes())
    for broken in [whole[:size] for size in range(0, len(whole), 997)] + [
        whole[:weights] + b"oops" + whole[weights + 4 :]
    ]:
        path.write_bytes(broken)
        with pytest.raises(ValueError, match="truncated or damaged"):
            nj.load(path, like)


def test_a_foreign_or_newer_file_is_refused(tmp_path):
    (tmp_path / "text").write_text("a,b\n1,2\n")
    np.savez(tmp_path / "arrays.npz", x=np.ones(3))
    np.savez(tmp_path / "newer.npz", header=np.frombuffer(b'{"format": "neuralucb_jax", "version": 99}', np.uint8))
    for name, message in (
        ("text", "not a neuralucb"),
        ("arrays.npz", "not a neuralucb"),
        ("newer.npz", "newer format"),
    ):
        with pytest.raises(ValueError, match=message):
            nj.load(tmp_path / name, trained(AGENT, 0))


@pytest.mark.parametrize(
    ("agent", "features", "message"),
    [
        (AGENTS["lin"], FEATURES, "agent is NeuralUCB there and LinUCB here"),
        (nj.NeuralUCB(ARMS, loss="logistic", **SMALL), FEATURES, "loss is 'squared' there"),
        (AGENT.replace(network=nj.networks.MLP((8,), jax.nn.tanh)), FEATURES, "network.activation"),
        (AGENT.replace(train_every=5), FEATURES, "train_every is 4 there"),
        (AGENT.replace(optimizer=partial(optax.adam, b2=0.5)), FEATURES, "optimizer.b1 is 0.7 there and not set here"),
        (AGENT.replace(optimizer=partial(optax.adam, b1=0.7, b2=0.5)), FEATURES, "b2 is not set there and 0.5 here"),
        (AGENT, 5, r"context shape is \(4,\) there"),
    ],
)
def test_a_file_from_other_settings_is_refused(path, agent, features, message):
    with pytest.raises(ValueError, match=message):
        nj.load(path, jax.eval_shape(agent.init, KEY, np.ones(features, "f")))


def test_a_subclass_with_a_setting_of_its_own_opens_its_parents_file_but_not_the_reverse(path):
    class Tagged(nj.NeuralUCB):
        tag: int = struct.field(pytree_node=False, default=1)

    nj.save(path, nj.load(path, jax.eval_shape(Tagged(ARMS, **SMALL).init, KEY, np.ones(FEATURES, "f"))))
    with pytest.raises(ValueError, match="tag is 1 there and not set here"):
        nj.load(path, trained(AGENT, 0))


def test_a_field_that_a_later_flax_gives_its_layers_does_not_lock_a_file(tmp_path, monkeypatch):
    def state_with(*fields):
        methods = {"__annotations__": dict.fromkeys(fields, int), "__call__": nn.compact(lambda _, x: nn.Dense(1)(x))}
        layer = type("Layer", (nn.Module,), methods)(*[0] * len(fields))
        return jax.eval_shape(nj.NeuralUCB(network=layer, buffer_size=1).init, KEY, np.ones((1, 1), "f"))

    nj.save(tmp_path / "state", jax.tree.map(lambda x: np.ones(x.shape, x.dtype), state_with()))
    with pytest.raises(ValueError, match=r"network\.precision is not set there"):
        nj.load(tmp_path / "state", state_with("precision"))
    monkeypatch.setattr("flax.__version__", "99")
    assert nj.load(tmp_path / "state", state_with("precision")).gamma == 1


def test_a_kill_during_save_leaves_the_last_file_whole(tmp_path):
    program = "import sys, numpy, neuralucb_jax as nj\nwhile True: nj.save(sys.argv[1], numpy.ones(10**7, 'f'))"
    process = python("-c", program, tmp_path / "state")
    while process.poll() is None and not ((tmp_path / "state").exists() and any(tmp_path.glob(".*.partial"))):
        time.sleep(0.001)
    process.kill()
    process.communicate()
    assert nj.load(tmp_path / "state", np.zeros(10**7, "f")).all()


def test_a_python_number_in_like_takes_the_width_that_was_saved(tmp_path):
    for saved in ({"step": jnp.int32(7), "loss": jnp.float32(0.5)}, {"step": 2**40, "loss": 0.1}):
        nj.save(tmp_path / "a.npz", saved)
        assert nj.load(tmp_path / "a.npz", like={"step": 0, "loss": 0.0}) == saved
    with pytest.raises(ValueError, match="loss is float64"):
        nj.load(tmp_path / "a.npz", like={"step": 0, "loss": 0})
