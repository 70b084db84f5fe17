import pytest

from examples import (
    exploration_bonus,
    from_logs,
    frozen_encoder,
    maze,
    own_bonus,
    own_covariance,
    own_trainer,
    pricing,
    recommender,
    rl_pipeline,
    serving,
)
from tests.helpers import import_nnx

pytestmark = pytest.mark.slow


def test_in_an_rl_pipeline_the_bandit_beats_uniform_picks():
    returns = rl_pipeline.main(num_steps=200, num_seeds=2)
    assert returns["NeuralUCB"] > returns["uniform"] + 0.05


def test_in_serving_it_beats_uniform_picks():
    rates = serving.main(num_requests=200)
    assert rates["NeuralUCB"] > 1.5 * rates["uniform"]


def test_uncertainty_finds_a_reward_that_random_play_does_not():
    shares = exploration_bonus.main(size=8, num_episodes=300, num_seeds=4)
    assert min(shares.pop("category"), shares.pop("one-hot")) > 0.5 > 3 * max(shares.values())


def test_ppo_finds_the_goal_of_the_maze_only_with_the_bonus():
    assert maze.main(num_iterations=60, num_seeds=2) == {"PPO with the bonus": 2, "PPO alone": 0}


@pytest.mark.optimized
def test_prices_come_close_to_the_best():
    assert pricing.main(num_seeds=3).mean() > 0.93


def test_from_logs_the_estimate_is_near_the_truth():
    values = from_logs.main(num_rows=4000)
    assert values["truth"] > 0.8 and values["doubly_robust"] == pytest.approx(values["truth"], abs=0.04)


def test_each_kind_of_network_learns_from_images():
    import_nnx()
    from examples import own_network

    assert min(own_network.main(num_rounds=600).values()) > 0.85


def test_the_recommender_beats_any_choice_that_ignores_the_user():
    rates = recommender.main(num_requests=3000)
    assert rates["NeuralUCB"] > rates["the best item for the average user"] + 0.05


def test_a_frozen_encoder_beats_learning_from_scratch():
    regrets = frozen_encoder.main(num_rounds=500)
    assert regrets["frozen encoder"] < regrets["from scratch"] / 2


@pytest.mark.parametrize("example", [own_bonus, own_covariance, own_trainer])
def test_a_part_of_ones_own_learns(example):
    own, uniform = (trace.regret[:, -500:].sum() for trace in example.main().traces["square"].values())
    assert own < uniform / 2
