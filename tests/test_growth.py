"""Long batches, long slates and lazy fading give the results of the plain ways, and memory stays in bounds."""

import jax
import numpy as np
import pytest

import neuralucb_jax as nj
from neuralucb_jax._core import machine
from neuralucb_jax.simulation import devices
from tests.helpers import ARMS, KEY, SMALL, assert_close, blobs


def test_a_slate_has_the_widths_of_a_float64_solve():
    items, agent = np.random.default_rng(0).normal(size=(200, 6)), nj.LinUCB()
    slate, z = agent.select_top(KEY, agent.init(KEY, items), items, 40), np.eye(6)
    for action, bonus in zip(slate.action, slate.bonus, strict=True):
        assert_close(bonus, np.sqrt(np.sum(items * np.linalg.solve(z, items.T).T, axis=1)), 1e-4)
        z += np.outer(items[action], items[action])


def test_a_batch_of_many_arms_needs_little_memory():
    agent, contexts = nj.NeuralUCB(1000), jax.ShapeDtypeStruct((4096, 10), np.float32)
    state = jax.eval_shape(agent.init, KEY, np.zeros(10, "f"))
    assert jax.jit(agent.select_batch).lower(KEY, state, contexts).compile().memory_analysis().temp_size_in_bytes < 5e8


@pytest.mark.slow
def test_a_lazily_faded_bonus_stays_within_its_stated_error_and_a_rollout_follows_it():
    agent, env = nj.NeuralUCB(ARMS, discount=0.99, covariance="full", **SMALL), blobs()
    init, instance, draws, decisions = jax.random.split(KEY, 4)
    drawn = [env.draw(jax.random.fold_in(draws, t), env.init(instance), t) for t in range(120)]
    state, total, ratios, actions = agent.init(init, drawn[0].context), 0, [], []
    for t, (x, _, rewards, _) in enumerate(drawn):
        g, action = (
            np.float64(agent.gradients(state, x)),
            agent.select(jax.random.fold_in(decisions, t), state, x).action,
        )
        exact = np.sqrt(np.sum(g * np.linalg.solve(np.eye(g.shape[1]) + total, g.T).T, axis=1))
        ratios.append(np.asarray(agent.uncertainty(state, x)) / exact)
        total, state = 0.99 * total + np.outer(g[action], g[action]), agent.update(state, x, action, rewards[action])
        actions.append(int(action))
    assert 0.964 < np.min(ratios) < 0.98 and np.max(ratios) < 1.001
    assert_close(np.array(ratios[::8]), 1, 1e-4)  # 0.99⁸ is the first power below 0.93
    final, trace = nj.rollout(KEY, agent, env, 120)
    assert trace.actions.tolist() == actions
    assert_close(agent.select(KEY, final, x), agent.select(KEY, state, x), 1e-4)


@pytest.mark.slow
def test_simulate_narrows_its_batches_to_the_memory_and_refuses_what_cannot_fit(monkeypatch):
    def run(rounds=30, **options):
        return nj.simulate(KEY, nj.LinUCB(), nj.envs.Linear(num_arms=200), rounds, 12, **options)

    expected, shares = run(), []
    monkeypatch.setattr(devices, "device_memory", lambda: 2**26)
    assert_close(run(progress=shares.append), expected)
    assert len(shares) > 1
    monkeypatch.setattr(devices, "device_memory", lambda: 2**19)
    with pytest.raises(ValueError, match="One run needs"):
        run()
    with pytest.raises(ValueError, match="The results need"):
        nj.simulate(KEY, nj.LinUCB(), nj.envs.Linear(), 2**31 - 1, 10_000)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000", "memory.max": "4096"}, 3),
        ({"cpu.max": "max 100000", "memory.max": "4096"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100", "memory/memory.limit_in_bytes": "4096"}, 8),
        ({"job/cpu.max": "300 100", "job/step/memory.max": "4096", "memory.max": "8192", "other/cpu.max": "1 1"}, 3),
        (
            {"memory/job/memory.limit_in_bytes": "4096", "cpu/a/cpu.cfs_quota_us": "2", "cpu/a/cpu.cfs_period_us": "1"},
            2,
        ),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(machine, "OWN_GROUPS", tmp_path / "own")
    for name, text in {**files, "own": "4:memory:/job/step\n3:cpu,cpuacct:/a\n0::/job/step"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    assert (machine.num_cores(), machine.host_memory()) == (cores, 4096)
