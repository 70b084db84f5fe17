"""`compare`, and its tables and plots."""

import jax
import numpy as np
import pytest

import neuralucb_jax as nj
from neuralucb_jax._core import sizes
from tests.helpers import KEY, assert_close, assert_same, blobs

AGENTS = {"ucb": lambda env: nj.LinUCB(env.num_arms), "a_b|%": lambda env: nj.LinUCB(env.num_arms, exploration=0)}
TASKS, ROUNDS = {"blobs": blobs(), "wheel": nj.envs.Wheel()}, {"blobs": 40, "wheel": 60}


def compared(**options):
    return nj.compare(KEY, AGENTS, TASKS, ROUNDS, 3, keep_states=True, keep_predictions=True, **options)


def test_each_run_is_the_rollout_of_its_seed(monkeypatch):
    monkeypatch.setattr(sizes, "CPU_BATCH_BYTES", 1)  # so that the runs come in several batches
    found, agent = compared(), nj.LinUCB(5)
    state, trace = nj.rollout(jax.random.split(KEY, 3)[2], agent, TASKS["wheel"], 60)
    kept = jax.tree.map(
        lambda x: x[2], [part["wheel"]["ucb"] for part in (found.traces, found.states, found.predictions)]
    )
    assert_close(kept[:2], [trace, state])
    means, bonuses, expected = kept[2]
    assert (np.argmax(means + bonuses, axis=1) == trace.actions)[10:].all()
    assert_close(expected.max(axis=1) - expected[np.arange(60), trace.actions], trace.regret)


@pytest.mark.slow
def test_an_interrupted_comparison_goes_on(tmp_path):
    def stop(share):
        if share > 0.6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compared(checkpoint=tmp_path, progress=stop)
    shares = []
    assert_same(vars(compared(checkpoint=tmp_path, progress=shares.append)), vars(compared()))
    assert shares == [1.0]


def test_the_table_pairs_the_seeds():
    def trace(*finals):
        return nj.Trace(None, None, np.array(finals, float)[:, None])

    found = nj.Comparison({"t": {"a": trace(100, 200, 300), "b_|%": trace(101, 203, 302)}})
    assert found.table("frame").iloc[1].tolist()[2:] == pytest.approx([202, 58.0258, 2, 3**-0.5], abs=1e-3)
    assert found.table().splitlines()[-1].split() == ["t", "b_|%", "202", "±", "58", "2.00", "±", "0.58"]
    assert "-2.00 ± 0.58" in found.table("markdown", baseline="b_|%") and r"b_\|%" in found.table("markdown", wide=True)
    assert r"b\_|\%" in found.table("latex") and r"202 $\pm$ 58" in found.table("latex")
    named = nj.Comparison({"t": {"a": trace(3, 3), r"b_ $\tau_t$": trace(1, 1)}})
    assert r"b\_ $\tau_t$" in named.table("latex") and r"$-$2.00 $\pm$" in named.table("latex")
    assert named.plot().legends[0].texts[1].get_parse_math()
    with pytest.raises(ValueError, match="keep_predictions=True"):
        found.plot(kind="bounds")


def test_an_agent_that_would_read_the_arms_rows_as_one_context_draws_a_warning():
    env, key = nj.envs.Linear(), jax.random.key(0)
    with pytest.warns(UserWarning, match="Leave num_arms out"):
        jax.eval_shape(lambda: nj.rollout(key, nj.LinUCB(env.num_arms), env, 3))


def test_the_plots_have_a_panel_for_each_task_and_end_at_the_right_figures(tmp_path):
    found = compared()
    figure = found.plot(tmp_path / "a.svg")
    assert [axes.get_title() for axes in figure.axes] == list(TASKS) and "<svg" in (tmp_path / "a.svg").read_text()
    assert figure.axes[1].lines[0].get_ydata()[-1] == pytest.approx(found.table("frame").regret[2])
    means, bonuses, expected = found.predictions["blobs"]["ucb"]
    held = found.plot(kind="bounds").axes[0].lines[0].get_ydata()
    assert held == pytest.approx(np.mean(expected <= means + bonuses, axis=(0, 2)))
    assert "<table>" in (page := found._repr_html_()) and "data:image/png" in page


@pytest.mark.parametrize(
    ("agents", "rounds", "message"),
    [
        ([nj.LinUCB(3)], 10, "agents must be a dict"),
        ({"a": nj.LinUCB}, 10, "is a class"),
        ({"a": nj.LinUCB(3)}, 10, "'a' cannot play 'wheel'"),
        (AGENTS, {"blobs": 10}, "num_rounds for 'wheel'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_played(agents, rounds, message):
    with pytest.raises(ValueError, match=message):
        nj.compare(KEY, agents, TASKS, rounds, progress=pytest.fail)


def test_agents_may_be_named_by_numbers():
    traces = {name: nj.Trace(*np.full((len(nj.Trace._fields), 2, 10), name)) for name in (0.5, 2.0)}
    results = nj.Comparison({"task": traces})
    assert "minus 0.5" in repr(results) and results.table("frame", baseline=2.0).difference.tolist() == [-15, 0]


def test_names_stay_text_in_tables_and_plots(tmp_path):
    names = ["$5 to $10", "$_$ {#", r"$\nonsense$", "<img src=x> *a* [b](c) d_e"]
    one = nj.Trace(np.zeros((2, 3), int), np.zeros((2, 3)), np.ones((2, 3)))
    found = nj.Comparison({"US$ or CA$": dict.fromkeys(names, one)})
    assert all(cell in found.table("latex") for cell in (r"\$5 to \$10", r"\$\_\$ \{\#", r"US\$ or CA\$"))
    assert r"\<img src=x\> \*a\* \[b\](c) d_e" in found.table("markdown") and "<img" not in found.table("html")
    legend = found.plot(tmp_path / "plot.png").legends[0]
    assert [text.get_text().replace(r"\$", "$") for text in legend.texts] == names
