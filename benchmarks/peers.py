"""Times other libraries on the rounds in an npz file. `speed` runs it in an environment that has them, and no JAX."""

import json
import logging
import sys
import time
import warnings

import numpy as np


def play(choose, learn, contexts, labels):
    """Returns the seconds per round, the seconds per choice and the regret."""
    choosing, regret, began = 0.0, 0, time.perf_counter()
    for context, label in zip(contexts, labels, strict=True):
        asked = time.perf_counter()
        arm = choose(context)
        choosing += time.perf_counter() - asked
        regret += int(arm != label)
        learn(context, arm, float(arm == label))
    return {"round": (time.perf_counter() - began) / len(labels), "select": choosing / len(labels), "regret": regret}


def numpy_linucb(num_arms, size):
    """The tight loop: Sherman–Morrison on a model per arm."""
    inverses, targets, weights = np.tile(np.eye(size), (num_arms, 1, 1)), *np.zeros((2, num_arms, size))

    def learn(x, arm, reward):
        u = inverses[arm] @ x
        inverses[arm] -= u[:, None] * (u / (1 + x @ u))
        targets[arm] += reward * x
        weights[arm] = inverses[arm] @ targets[arm]

    return lambda x: (weights @ x + np.sqrt(inverses @ x @ x)).argmax(), learn


def numpy_neuralucb(num_arms, size):
    """The default agent's work, without its checks: 63 units, last-layer Z, and four Adam steps every ten rounds."""
    rng, history = np.random.default_rng(0), np.zeros((10_000, size + 2), np.float32)
    params = [np.float32(rng.normal(size=shape) / shape[0] ** 0.5) for shape in ((size, 63), (63, num_arms))]
    moments, inverses = [np.zeros((2, *p.shape), np.float32) for p in params], np.tile(np.eye(63), (num_arms, 1, 1))
    count = 0

    def choose(x):
        h = np.maximum(x @ params[0], 0)
        return (h @ params[1] + 0.1 * np.sqrt(inverses @ h @ h)).argmax()

    def learn(x, arm, reward):
        nonlocal count
        h = np.maximum(x @ params[0], 0)
        u = inverses[arm] @ h
        inverses[arm] -= u[:, None] * (u / (1 + h @ u))
        history[count % len(history)], count = (*x, arm, reward), count + 1
        for step in range(count // 10 * 4 - 3, count // 10 * 4 + 1) if count % 10 == 0 else ():
            rows = history[rng.integers(min(count, len(history)), size=64)]
            h = np.maximum(rows[:, :-2] @ params[0], 0)
            error = (h @ params[1] - rows[:, -1:]) * (rows[:, -2:-1] == np.arange(num_arms)) / 64
            for p, m, g in zip(
                params, moments, (rows[:, :-2].T @ (error @ params[1].T * (h > 0)), h.T @ error), strict=True
            ):
                m[0] += 0.1 * (g - m[0])
                m[1] += 0.001 * (g * g - m[1])
                p -= 0.01 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * m[0] / (np.sqrt(m[1]) + 1e-8)

    return choose, learn


def contextualbandits_linucb(num_arms, size):
    from contextualbandits.online import LinUCB

    model = LinUCB(num_arms, alpha=1.0, lambda_=1.0, fit_intercept=False, ucb_from_empty=True, random_state=1, njobs=1)
    return lambda x: int(model.predict(x[None])[0]), lambda x, a, r: model.partial_fit(
        x[None], np.array([a]), np.array([r])
    )


def mabwiser_linucb(num_arms, size):
    from mabwiser.mab import MAB, LearningPolicy

    model = MAB(list(range(num_arms)), LearningPolicy.LinUCB(alpha=1.0, l2_lambda=1.0))
    model.fit([0], [0.0], np.zeros((1, size)))  # it must be fitted first, and a zero context teaches it nothing
    return lambda x: model.predict(x[None]), lambda x, arm, reward: model.partial_fit([arm], [reward], x[None])


def calvera_neuralucb(num_arms, size):
    """It has only the diagonal Z and a context per arm. Its `weight_decay` is both λ and Adam's penalty."""
    import lightning
    import torch
    from calvera.bandits import NeuralUCBBandit

    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # faster than more, on a network this small
    network = torch.nn.Sequential(torch.nn.Linear(num_arms * size, 100), torch.nn.ReLU(), torch.nn.Linear(100, 1))
    schedule = {"min_samples_required_for_training": 10, "initial_train_steps": 0, "early_stop_threshold": None}
    rates = {"learning_rate": 2e-3, "weight_decay": 1e-4, "exploration_rate": 1.0}
    bandit = NeuralUCBBandit(num_arms * size, network, train_batch_size=64, **schedule, **rates)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)

    def blocks(x):
        return torch.from_numpy(np.kron(np.eye(num_arms, dtype=np.float32), x))[None]

    def learn(x, arm, reward):
        bandit.record_feedback(blocks(x)[:, arm : arm + 1], torch.tensor([[reward]]))
        if bandit.should_train_network:
            lightning.Trainer(max_steps=10, max_epochs=10, accelerator="cpu", **quiet).fit(bandit)

    return lambda x: int(bandit.forward(blocks(x))[0].argmax()), learn


PEERS = {"calvera": calvera_neuralucb, "contextualbandits": contextualbandits_linucb, "mabwiser": mabwiser_linucb}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rounds = np.load(sys.argv[2])
    x, y, sizes = rounds["contexts"], rounds["labels"], (int(rounds["num_arms"]), rounds["contexts"].shape[1])
    play(*PEERS[sys.argv[1]](*sizes), x[:30], y[:30])  # imports and first calls stay out of the timing
    print(json.dumps(play(*PEERS[sys.argv[1]](*sizes), x, y)))
