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
