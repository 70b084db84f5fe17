"""Logs of a small product, whose best arm depends on the country and on the size of the request."""

import numpy as np
import pandas as pd

NAMES, CHANCES = np.array(["small", "=big", "medium"]), np.array([0.5, 0.3, 0.2])
RECORD = {"country": "FR", "tokens": 300.5, "user_id": 7, "text": [0.5, -1.0]}


def best_arms(frame):
    return NAMES[np.where(frame.country == "DE", 0, np.where(frame.tokens > 200, 1, 2))]


def logs(rows, seed=0):
    """The best arm is clicked 80% of the time, and the others 10%."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "country": rng.choice(["DE", "FR", "US"], rows),
            "tokens": rng.uniform(0, 400, rows).round(2),
            "user_id": rng.integers(6, size=rows),
            "text": rng.normal(size=(rows, 2)).round(2).tolist(),
        }
    )
    actions = rng.choice(3, rows, p=CHANCES)
    clicks = rng.random(rows) < np.where(NAMES[actions] == best_arms(frame), 0.8, 0.1)
    return frame.assign(action=NAMES[actions], reward=clicks * 1, propensity=CHANCES[actions])


def share_of_best(policy, rows=150):
    frame = logs(rows, seed=99)
    return np.mean([policy.select(record).arm for record in frame.to_dict("records")] == best_arms(frame))


OFFERS = np.array(["a", "b", "c"])


def rates(age):
    """Each offer's click rate. The best offer earns 0.3 from everyone, and random play about 0.19."""
    return np.where(np.asarray(age)[:, None] < 40, [0.3, 0.1, 0.18], [0.1, 0.3, 0.18])


def offers(rows, seed=0, rates=rates):
    """A uniform log of three offers."""
    rng = np.random.default_rng(seed)
    age, actions = rng.uniform(18, 62, rows).round(2), rng.integers(3, size=rows)
    clicks = rng.random(rows) < rates(age)[np.arange(rows), actions]
    return pd.DataFrame({"age": age, "action": OFFERS[actions], "reward": 1 * clicks, "propensity": 1 / 3})


def worth(policy, rates=rates):
    ages = np.linspace(18, 62, 200)
    chosen = np.array([policy.select({"age": age}).arm for age in ages])
    return np.sum(rates(ages) * (chosen[:, None] == OFFERS)) / len(ages)
