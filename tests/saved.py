"""The agents whose states lie in tests/checkpoints.

`python -m tests.saved FOLDER` adds the missing files of the small agents. Before a release, `--all` adds the rest.
`python -m tests.saved FOLDER --policies` writes the files of tests/policies.
"""

import functools
import gzip
import json
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

import neuralucb_jax as nj
from tests.helpers import AGENTS, ARMS, FEATURES, KEY, SMALL, as_record, feedback, import_nnx, shaped, taking, trained
from tests.logs import logs


class Skip(nn.Module):
    """A deep part beside a linear one. Format 1 took the linear one alone for the last layer."""

    @nn.compact
    def __call__(self, x):
        hidden = nn.tanh(nn.Dense(8)(x))
        return nn.Dense(1)(hidden) + nn.Dense(1)(x)


def Perceptron(rngs):  # the saved files hold this name
    nnx = import_nnx()

    class Module(nnx.Module):
        def __init__(self):
            self.hidden, self.head = nnx.Linear(FEATURES, 8, rngs=rngs), nnx.Linear(8, ARMS, rngs=rngs)

        def __call__(self, x):
            return self.head(nnx.relu(self.hidden(x)))

    return Module()


SAVED = {
    **AGENTS,
    "default-neural": nj.NeuralUCB(ARMS),
    "default-neural-per-arm": nj.NeuralUCB(),
    "default-neural-logistic": nj.NeuralUCB(ARMS, loss="logistic"),
    "default-neural-ts": nj.NeuralTS(),
    "default-neural-epsilon": nj.NeuralEpsilonGreedy(),
    "default-ntk": nj.NTKUCB(),
    "default-paper": nj.NeuralUCB.paper(20, 2),
    "default-ucb0": nj.NeuralUCB0(),
    "default-kernel": nj.KernelUCB(ARMS),
    "default-lin-ts": nj.LinTS(),
    "default-auto": nj.Auto(ARMS),
    "default-auto-records": taking(as_record, nj.Auto)(ARMS, loss="logistic"),
    "default-blend": nj.Blend((nj.Auto(ARMS), nj.Ensemble(ARMS, size=2))),
    "default-ucb0-mlp": nj.NeuralUCB0(network=nj.networks.MLP(), covariance="dual", buffer_size=64),
    "paper-scaled": nj.NeuralUCB.paper(4, 2, normalize=True, batch_size=4, train_steps=3, buffer_size=64),
    "skip": nj.NeuralUCB(network=Skip()),
    "skip-discount": nj.NeuralUCB(network=Skip(), discount=0.9, buffer_size=64),
    "nnx": nj.NeuralUCB(ARMS, **{**SMALL, "network": Perceptron}),
}
ROUNDS = 45


def nest(lin, neural):
    """Returns a user's own pytree, with a stack of states and a part of a state in it."""
    stacked = jax.tree.map(lambda x: np.stack([x, x]), neural)
    return {"step": np.int64(2**40), "bandits": [lin, stacked], "z": lin.covariance}


def policy_choices(policy):
    return [
        policy.select(record | {"note": ["x", record["country"]]})[:2] for record in logs(12, seed=5).to_dict("records")
    ]


def write_policies(folder):
    """Adds the missing files: policies with each kind of agent, and some without their rows."""
    frame, expected = logs(600), json.loads((folder / "choices.json").read_text())
    default = nj.Policy.from_logs(frame.replace({"action": {"medium": "17"}}), epsilon=0)
    default.drop_arms(["small"])
    default.learn(frame[:50].assign(action="small"), again=True)
    described = frame.assign(size=frame.action.str.len(), family=frame.action.str[0])
    offered = nj.Policy.from_logs(described, arm_features=["size", "family"], agent=nj.LinUCB, epsilon=0, capacity=8)
    neural = nj.Policy.from_logs(frame, agent=nj.NeuralUCB, epsilon=0, capacity=8)
    rich = frame.assign(usd=frame.action.str.len(), loss=1 - frame.reward, note=[["x", c] for c in frame.country]).drop(
        columns="reward"
    )
    priced = nj.Policy.from_logs(
        rich, reward="loss", minimize=True, cost="usd", budget=4.8, agent=nj.LinUCB, capacity=8, seed=0
    )
    policies = {"default": default, "arm-features": offered, "serving": default, "neural": neural, "budget": priced}
    for name, policy in policies.items():
        if f"{name}.npz.gz" in expected:
            continue
        is_light = name in ("arm-features", "serving")
        write(folder / f"{name}.npz", policy, functools.partial(_save_policy, serving_only=is_light))
        counts = [policy.arms, policy.num_discarded, int(policy.state.num_observations)]
        expected[f"{name}.npz.gz"] = {"counts": counts, "arms": [arm for arm, _ in policy_choices(policy)]}
    (folder / "choices.json").write_text(json.dumps(expected) + "\n")


def _save_policy(path, policy, serving_only):
    policy.save(path, serving_only=serving_only)


def write(path, value, save=nj.save):
    save(path, value)
    path.with_suffix(".npz.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
    path.unlink()


def main(folder, everything):
    index = folder / "decisions.json"
    decisions = json.loads(index.read_text()) if index.exists() else {}
    for name, agent in (SAVED if everything else AGENTS).items():
        if name not in decisions:
            state, context = trained(agent, ROUNDS), feedback(agent, 1, seed=9)[0][0].round(2)
            write(folder / f"{name}.npz", state)
            found = {"context": context, **agent.select(KEY, state, shaped(agent, context))._asdict()}
            decisions[name] = {k: np.float64(found[k]).round(5).tolist() for k in ("context", "mean", "bonus")}
            decisions[name]["rounds"] = ROUNDS
    if everything and not (folder / "nested.npz.gz").exists():
        write(folder / "nested.npz", nest(trained(AGENTS["lin"]), trained(AGENTS["neural"])))
    index.write_text("{\n" + ",\n".join(f' "{k}": {json.dumps(v)}' for k, v in decisions.items()) + "\n}\n")


if __name__ == "__main__":
    if "--policies" in sys.argv:
        write_policies(Path(sys.argv[1]))
    else:
        main(Path(sys.argv[1]), everything="--all" in sys.argv)
