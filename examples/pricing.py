"""Sets a price from 5 to 50 for each customer, who buys if it is below what they are willing to pay."""

import jax
import jax.numpy as jnp

import neuralucb_jax as nj


def chance_to_buy(customer, price):
    return jax.nn.sigmoid((25 + 8 * customer[0] + 4 * customer[1] - price) / 3)


def run(key, agent, num_rounds):
    """Returns the expected revenue of the last fifth of the rounds, as a share of the best prices'."""

    def step(state, key):
        customer_key, price_key, purchase_key = jax.random.split(key, 3)
        customer = jax.random.truncated_normal(customer_key, -2, 2, (3,))
        point = agent.select_continuous(price_key, state, customer, low=5.0, high=50.0)
        price, prices = point.context[0], jnp.linspace(5, 50, 451)
        revenue = price * jax.random.bernoulli(purchase_key, chance_to_buy(customer, price))
        state = agent.update(state, nj.Candidates(customer, point.context[None]), 0, revenue)
        return state, (price * chance_to_buy(customer, price), jnp.max(prices * chance_to_buy(customer, prices)))

    state = agent.init(key, nj.Candidates(jnp.zeros(3), jnp.zeros((1, 1))))
    earned, best = jax.lax.scan(step, state, jax.random.split(key, num_rounds))[1]
    return earned[-num_rounds // 5 :].sum() / best[-num_rounds // 5 :].sum()


def main(num_rounds=5000, num_seeds=16):
    play = jax.jit(run, static_argnames="num_rounds")
    shares = jnp.array([play(jax.random.key(seed), nj.NeuralUCB(), num_rounds) for seed in range(num_seeds)])
    print(f"NeuralUCB earns {shares.mean():.1%} of the best revenue, and {shares.min():.1%} under its worst seed.")
    return shares


if __name__ == "__main__":
    main()
