import json
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import neuralucb_jax as nj
from tests.helpers import AGENTS, ARMS, FEATURES, KEY, ROOT, SMALL, assert_close, assert_same, feedback, python, trained

AGENT = AGENTS["neural"]


@pytest.fixture
def path(tmp_path):
    nj.save(tmp_path / "state", trained(AGENT))
    return tmp_path / "state"


@pytest.mark.parametrize("name", AGENTS)
def test_a_file_of_format_1_opens_and_decides_as_it_did(name):
    """Never write these files again: they stand for what users have saved."""
    agent, folder = AGENTS[name], ROOT / "tests" / "checkpoints" / "1"
    expected = json.loads((folder / "decisions.json").read_text())[name]
    context = np.float32(expected["context"])
    state = nj.load(folder / f"{name}.npz", like=jax.eval_shape(agent.init, KEY, context))
    decision = agent.select(KEY, state, context)
    assert state.num_observations == 10
    assert_close([decision.mean.tolist(), decision.bonus.tolist()], [expected["mean"], expected["bonus"]])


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
        (AGENT, 5, r"context shape is \(4,\) there"),
    ],
)
def test_a_file_from_other_settings_is_refused(path, agent, features, message):
    with pytest.raises(ValueError, match=message):
        nj.load(path, jax.eval_shape(agent.init, KEY, np.ones(features, "f")))


def test_a_kill_during_save_leaves_the_last_file_whole(tmp_path):
    program = "import sys, numpy, neuralucb_jax as nj\nwhile True: nj.save(sys.argv[1], numpy.ones(10**7, 'f'))"
    process = python("-c", program, tmp_path / "state")
    while process.poll() is None and not ((tmp_path / "state").exists() and any(tmp_path.glob(".*.partial"))):
        time.sleep(0.001)
    process.kill()
    process.communicate()
    assert nj.load(tmp_path / "state", np.zeros(10**7, "f")).all()
