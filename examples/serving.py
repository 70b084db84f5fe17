"""Serves the top 3 of 500 changing items, with clicks that come late, out of order or never, across a restart."""

import heapq
import tempfile
from pathlib import Path

import jax
import numpy as np

import neuralucb_jax as nj

NUM_ITEMS, DIMENSION = 500, 384


class Shop:
    """Stands in for the world. Like real embeddings, these vary along far fewer directions than they have."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.topics = self.rng.normal(size=(12, DIMENSION)) / 12**0.5
        self.taste = self.rng.normal(size=DIMENSION) / DIMENSION**0.5
        self.items = self.new_items(NUM_ITEMS)

    def new_items(self, count):
        return (self.rng.normal(size=(count, 12)) @ self.topics).astype(np.float32)

    def request(self):
        """Returns the embeddings, and which items are in stock."""
        self.items[self.rng.integers(NUM_ITEMS, size=5)] = self.new_items(5)
        return self.items, self.rng.random(NUM_ITEMS) < 0.9

    def click_rate(self, embeddings):
        return 1 / (1 + np.exp(2 - embeddings @ self.taste))


class Service:
    """The process that serves. It starts from its checkpoint, if there is one."""

    def __init__(self, path):
        self.agent, self.path = nj.NeuralUCB(loss="logistic"), path
        self.state = self.agent.init(jax.random.key(0), np.zeros((NUM_ITEMS, DIMENSION), np.float32))
        if path.exists():
            self.state = nj.load(path, like=self.state)
        self.update = jax.jit(self.agent.update, donate_argnums=0)  # writes into the buffer, and does not copy it

    def recommend(self, request_id, embeddings, in_stock):
        slate = self.agent.select_top(jax.random.key(request_id), self.state, embeddings, 3, in_stock)
        return [item for item in slate.action.tolist() if item >= 0]

    def learn(self, embedding, clicked):
        self.state = self.update(self.state, embedding[None], 0, clicked)  # only the shown item's row is needed

    def stop(self):
        nj.save(self.path, self.state)


def main(num_requests=1000):
    shop, pending, served, uniform = Shop(), [], [], []
    with tempfile.TemporaryDirectory() as folder:
        service = Service(Path(folder) / "state.npz")
        for now in range(num_requests):
            if now == num_requests // 2:
                service.stop()
                service = Service(service.path)
                print(f"Restarted with {service.state.num_observations} observations")
            embeddings, in_stock = shop.request()
            uniform.append(shop.click_rate(embeddings[in_stock]).mean())
            for embedding in embeddings[service.recommend(now, embeddings, in_stock)]:
                served.append(shop.click_rate(embedding))
                if shop.rng.random() < 0.8:  # the rest is never heard of
                    clicked = float(shop.rng.random() < served[-1])
                    heapq.heappush(pending, (now + shop.rng.exponential(20), clicked, embedding))
            while pending and pending[0][0] <= now:
                _, clicked, embedding = heapq.heappop(pending)
                service.learn(embedding, clicked)
    print(f"Click rate {np.mean(served):.3f}, against {np.mean(uniform):.3f} for uniform picks")
    return {"NeuralUCB": np.mean(served), "uniform": np.mean(uniform)}


if __name__ == "__main__":
    main()
