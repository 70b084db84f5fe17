"""Holds the code to rounds recorded from commit 3e33d86, where `python -m tests.test_pinned` wrote them."""

import jax
import numpy as np
import pytest

import neuralucb_jax as nj
from tests.helpers import AGENTS, ARMS, KEY, ROOT, SMALL, assert_close, feedback
from tests.saved import SAVED
from tests.test_contract import env_of

PINNED = {
    **AGENTS,
    "default": SAVED["default-neural"],
    "nnx": SAVED["nnx"],
    "radius": nj.NeuralUCB(ARMS, radius=nj.ConfidenceRadius(), **SMALL),
    "kernel-discount": nj.KernelUCB(discount=0.97, buffer_size=40),
    "paper-term": nj.NeuralUCB.paper(4, 2, train_steps=3, batch_size=4, optimization_term=True, train_every=3),
}
FILE, ROUNDS = ROOT / "tests" / "pinned.npz", 300


def record(agent):
    def step(state, row):
        decision = agent.select(KEY, state, row[0])
        return agent.update(state, *row), jax.numpy.stack([decision.mean, decision.bonus])

    rows = feedback(agent, ROUNDS)
    start = agent.init(KEY, rows[0][0])
    warm = agent.select_batch(KEY, nj.offline.warm_start(agent, start, *rows), rows[0][:5])
    return {
        "decisions": jax.lax.scan(step, start, rows)[1],
        "actions": nj.rollout(KEY, agent, env_of(agent), ROUNDS)[1].actions,
        "warm": np.stack([warm.mean, warm.bonus]),
    }


@pytest.mark.parametrize("name", PINNED)
def test_it_plays_as_the_release_did(name):
    with np.load(FILE) as pinned:
        for part, value in record(PINNED[name]).items():
            if part == "actions":  # rounding may tip a close call
                assert np.mean(value == pinned[f"{name}/{part}"]) > 0.98
            else:
                assert_close(value, pinned[f"{name}/{part}"], 1e-4)


if __name__ == "__main__":
    np.savez_compressed(FILE, **{f"{n}/{k}": v for n, agent in PINNED.items() for k, v in record(agent).items()})
