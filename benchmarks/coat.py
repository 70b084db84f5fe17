"""Coat as a bandit task: a user arrives, and the 16 coats that they rated are the candidates."""

import numpy as np

import neuralucb_jax as nj
from benchmarks.noisy import Task

TASKS = {"coat": False, "coat, with ids": True}
ROUNDS = 5_000  # about 17 visits of each user


def build(folder, with_ids):
    """The reward is the rating, from 1 to 5. Users and coats have 0/1 features, and perhaps their ids."""
    data = np.load(folder / "coat.npz")
    ratings = data["random"]
    items = np.nonzero(ratings)[1].reshape(len(ratings), -1)
    shared, arms = {"features": data["user_features"]}, {"features": data["item_features"][items]}
    if with_ids:
        shared["id"] = nj.Category(np.arange(len(ratings)), size=len(ratings))
        arms["id"] = nj.Category(items, size=ratings.shape[1])
    return Task(nj.envs.Table(nj.Candidates(shared, arms), np.take_along_axis(ratings, items, axis=1)), ROUNDS)
