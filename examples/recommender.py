"""Recommends one of ten offered items to each user. Users and items have ids, and the items also have a price."""

import jax
import numpy as np

import neuralucb_jax as nj

NUM_USERS, NUM_ITEMS, OFFERED = 100, 30, 10


def main(num_requests=6000):
    rng = np.random.default_rng(0)
    user_ids = rng.choice(50_000, NUM_USERS, replace=False)
    prices = rng.uniform(5, 50, NUM_ITEMS)
    # What the agent has to find out: each item's quality, and whether each user likes cheap or dear things.
    quality, taste = rng.normal(0, 0.7, NUM_ITEMS), rng.choice([-1, 1], NUM_USERS)
    click_rates = 1 / (1 + np.exp(1.5 - quality - np.outer(taste, prices - 27) / 10))

    def offer(user, items):
        return nj.Candidates(
            shared={"id": nj.Category(user_ids[user], size=50_000)},
            arms={"id": nj.Category(items, size=2_000), "price": prices[items]},
        )

    agent = nj.NeuralUCB(loss="logistic")
    state = agent.init(jax.random.key(0), offer(0, np.arange(OFFERED)))
    update = jax.jit(agent.update, donate_argnums=0)  # in place, so the embedding tables are not copied
    history = []
    for request in range(num_requests):
        user, items = rng.integers(NUM_USERS), rng.choice(NUM_ITEMS, OFFERED, replace=False)
        shown = items[int(agent.select(jax.random.key(request), state, offer(user, items)).action)]
        click = float(rng.random() < click_rates[user, shown])
        state = update(state, offer(user, [shown]), 0, click)  # feedback needs only the item that was shown
        favourite = items[click_rates[:, items].mean(axis=0).argmax()]
        history.append([*click_rates[user, [shown, favourite]], click_rates[user, items].max()])

    names = "NeuralUCB", "the best item for the average user", "the best item for each user"
    rates = dict(zip(names, np.mean(history[-1000:], axis=0), strict=True))
    for name, rate in rates.items():
        print(f"{name}: a click rate of {rate:.0%} in the last 1,000 requests")
    return rates


if __name__ == "__main__":
    main()
