"""Starts an agent from another policy's logs, and estimates what it would earn before it goes live."""

import jax
import numpy as np

import neuralucb_jax as nj


def main(num_rows=8000):
    rng = np.random.default_rng(0)
    contexts = rng.normal(size=(num_rows, 5)).astype(np.float32)
    best = (np.hypot(contexts[:, 0], contexts[:, 1]) > 1.2) * (1 + (contexts[:, 2] > 0))
    policy = np.array([0.5, 0.3, 0.2])
    actions = rng.choice(3, num_rows, p=policy)
    logs, half = (contexts, actions, 1.0 * (actions == best), policy[actions]), num_rows // 2

    # With ε above 0, this agent's own logs can be used in the same way later.
    key, agent = jax.random.key(0), nj.NeuralUCB(num_arms=3, rule=nj.rules.UCB(epsilon=0.05))
    cold = agent.init(key, contexts[0])
    warm = nj.offline.warm_start(agent, cold, *(column[:half] for column in logs[:3]))

    results = {}
    for method in ("ips", "snips", "doubly_robust", "shrunk_doubly_robust"):
        value, stderr, size = nj.offline.evaluate(agent, warm, *(column[half:] for column in logs), method=method)
        results[method] = value
        print(f"{method}: {value:.3f} ± {stderr:.3f}, from {size:.0f} effective samples")
    policies = jax.vmap(agent.probabilities, (None, 0))(warm, contexts[half:])
    results["truth"] = float(policies[np.arange(len(policies)), best[half:]].mean())
    print(f"truth: {results['truth']:.3f}, against {logs[2].mean():.3f} for the logging policy")
    return results


if __name__ == "__main__":
    main()
