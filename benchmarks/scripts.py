"""The algorithm of the authors' scripts in NumPy, from its description, to hold `NeuralUCB.authors` against."""

import numpy as np


class Scripts:
    """One hidden layer of ReLU units and a diagonal Z. `weights` is [kernel, bias, output kernel, output bias]."""

    def __init__(self, rng, num_inputs, regularization, nu, weights=None, width=100):
        shapes = ((num_inputs, width), num_inputs), (width, num_inputs), (width, width), ((), width)
        self.weights = weights or [np.array(rng.uniform(-1, 1, shape) / fan_in**0.5) for shape, fan_in in shapes]
        self.z = [np.full(np.shape(w), float(regularization)) for w in self.weights]
        self.rng, self.regularization, self.nu, self.rows = rng, regularization, nu, []

    def value_and_gradient(self, x):
        kernel, bias, output, offset = self.weights
        hidden = np.maximum(x @ kernel + bias, 0)
        signal = output * (hidden > 0)
        return hidden @ output + offset, [np.outer(x, signal), signal, hidden, 1.0]

    def bounds(self, contexts):
        """Returns each arm's mean and bonus."""
        means, gradients = zip(*map(self.value_and_gradient, contexts), strict=True)
        variances = [sum(np.sum(part**2 / z) for part, z in zip(g, self.z, strict=True)) for g in gradients]
        return np.array(means), np.sqrt(self.regularization * self.nu * np.array(variances))

    def update(self, x, reward):
        self.z = [z + part**2 for z, part in zip(self.z, self.value_and_gradient(x)[1], strict=True)]
        self.rows.append((x, reward))
        if (t := len(self.rows) - 1) < 2000 or t % 100 == 0:
            self.train()

    def train(self):
        order, total = self.rng.permutation(len(self.rows)), 0.0
        for step in range(1000):
            x, reward = self.rows[order[step % len(order)]]
            f, gradient = self.value_and_gradient(x)
            for w, g in zip(self.weights, gradient, strict=True):
                w -= 0.01 * (2 * (f - reward) * g + self.regularization * w)
            total += (f - reward) ** 2
            if (step + 1) % len(order) == 0:
                if total / len(order) <= 1e-3:
                    return
                total = 0.0


def mistakes(seed, features, labels, regularization, nu):
    """Plays the rows in their order, with each at length 1 in its arm's block."""
    blocks = np.eye(labels.max() + 1)
    learner, count = Scripts(np.random.default_rng(seed), len(blocks) * features.shape[1], regularization, nu), 0
    for x, label in zip(features, labels, strict=True):
        contexts = np.kron(blocks, x / np.linalg.norm(x))
        arm = np.argmax(np.add(*learner.bounds(contexts)))
        learner.update(contexts[arm], float(arm == label))
        count += arm != label
    return int(count)
