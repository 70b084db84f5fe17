"""How often each estimator's 95% interval covers a known truth, and how wide it is beside that of IPS."""

import warnings

import jax
import numpy as np

import neuralucb_jax as nj
from benchmarks import common
from neuralucb_jax._core.text import table
from neuralucb_jax.logs.offers import Requests
from neuralucb_jax.offline.evaluation import Evaluation
from neuralucb_jax.policy.scoring import scores_of

FEATURES, ARMS = 6, 5
METHODS = ["shrunk_doubly_robust", "doubly_robust", "ips", "direct"]


class World:
    """Rewards and a logging policy that both depend on the context, so that the logs are confounded."""

    def __init__(self, rate=None, sharpness=1.0, is_curved=False, epsilon=None):
        self.rate, self.sharpness, self.is_curved, self.epsilon = rate, sharpness, is_curved, epsilon
        self.slopes = np.random.default_rng(0).normal(size=(3, FEATURES, ARMS)) / FEATURES**0.5

    def draw(self, rows, seed):
        """Returns the logs, and every arm's mean reward."""
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(rows, FEATURES)).astype(np.float32)
        first, second, other = x @ self.slopes
        score = first * second + np.abs(first) if self.is_curved else first
        means = 1 / (1 + np.exp(-score) * (1 / self.rate - 1)) if self.rate else 2 + score
        chances = np.exp(self.sharpness * (0.6 * score + 0.8 * other).clip(-3, 3))
        if self.epsilon:
            chances = self.epsilon / ARMS + (1 - self.epsilon) * (chances == chances.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        played = np.arange(rows), (rng.random((rows, 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
        rewards = rng.random(rows) < means[played] if self.rate else means[played] + rng.normal(size=rows)
        return (x, played[1], rewards.astype(float), chances[played]), means


WORLDS = {
    "uniform logs, 10% clicks": World(0.1, sharpness=0),
    "softmax logs, 10% clicks": World(0.1),
    "softmax logs, 1% clicks": World(0.01),
    "sharp logs, normal rewards": World(sharpness=2),
    "ε-greedy logs, 30% clicks": World(0.3, epsilon=0.2),
    "curved logs and rewards": World(is_curved=True),
}


def measure(world, rows, seeds, is_logged):
    """Returns each method's coverage, and its mean width over that of IPS."""
    agent, (logs, _) = nj.LinUCB(ARMS, rule=nj.rules.UCB(0.05)), world.draw(2000, 10**6)
    state = nj.offline.warm_start(agent, agent.init(jax.random.key(0), logs[0][0]), *logs[:3])
    (contexts, *_), means = world.draw(1_000_000, 10**6 + 1)
    truth = np.mean(np.sum(jax.vmap(agent.probabilities, (None, 0))(state, contexts) * means, axis=1), dtype=float)
    estimates = []
    for seed in range(seeds):
        *logs, propensities = world.draw(rows, seed)[0]
        evaluation = Evaluation(agent, state, *logs, propensities if is_logged else None)
        estimates.append([evaluation.estimate(method)[:2] for method in METHODS])
    values, errors = np.moveaxis(np.array(estimates), 2, 0)
    widths = errors.mean(axis=0)
    return np.mean(np.abs(values - truth) <= 1.96 * errors, axis=0), widths / widths[METHODS.index("ips")]


def differences(world, rows, seeds):
    """Returns how often `Policy.evaluate` covers the true difference from the logging policy, and from an older one."""

    def log(rows, seed):
        contexts, *feedback = world.draw(rows, seed)[0]
        return {"x": contexts, **dict(zip(("action", "reward", "propensity"), feedback, strict=True))}

    new, old = (nj.Policy.from_logs(log(size, 10**6), agent=nj.LinUCB, keep=["x"], discount=1) for size in (8000, 800))
    (contexts, actions, *_), means = world.draw(200_000, 10**6 + 1)

    def truth(policy):
        snapshot = policy._snapshot  # noqa: SLF001
        records = np.array([snapshot.encoder.encode({"x": x}) for x in contexts.tolist()])
        return np.mean(
            np.sum(scores_of(snapshot, Requests(records, np.ones(means.shape, bool))).probability * means, axis=1)
        )

    gaps = truth(new) - np.array([means[np.arange(len(means)), actions].mean(), truth(old)])
    ends = np.array(
        [
            [new.evaluate(log(rows, seed), against=rival)["difference_interval"] for rival in (None, old)]
            for seed in range(seeds)
        ]
    )
    return np.mean((ends[..., 0] <= gaps) & (gaps <= ends[..., 1]), axis=0)


def main():
    flags = common.parser(__doc__)
    flags.add_argument("--rows", type=int, default=5_000)
    flags.add_argument("--seeds", type=int, default=100)
    flags.add_argument("--differences", action="store_true", help="measures those between policies instead")
    options, rows = flags.parse_args(), []
    results = common.Results(options.out / f"coverage-{options.rows}-{options.seeds}.json")
    warnings.simplefilter("ignore", UserWarning)
    if options.differences:
        found = {name: differences(world, options.rows, options.seeds) for name, world in WORLDS.items()}
        rows = [[name, *(f"{share:.1%}" for share in shares)] for name, shares in found.items()]
        return print(table(["logs", "from the logging policy", "from an older policy"], rows))
    for name, world in WORLDS.items():
        for source in ("logged", "estimated"):
            arguments = world, options.rows, options.seeds, source == "logged"
            figures = results.get(f"{name}, {source}", lambda arguments=arguments: measure(*arguments))
            rows.append([name, source, *(f"{covered:.0%}, {width:.2f}" for covered, width in figures.T)])
    print(common.machine(), table(["logs", "propensities", *METHODS], rows), sep="\n\n")


if __name__ == "__main__":
    main()
