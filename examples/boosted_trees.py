"""Gradient-boosted stumps on the breast cancer data that scikit-learn ships.

Each round needs every example's logit under all earlier trees. A LookupTable caches
[tree id, node id, logit] for each example id, so a round applies only the newest tree.
The two ids ride in the float32 vector as bits, which the table keeps exactly.

Run it as `python examples/boosted_trees.py`. It needs scikit-learn, for the data alone.
"""

import asyncio
from dataclasses import dataclass, field

import numpy as np

from pipeline import Dataset, LookupTable, Variable

ROUNDS = 60
BINS = 16
LEARNING_RATE = 0.3
L2 = 1.0


@dataclass(frozen=True)
class Stump:
    feature: int
    threshold: int
    leaves: np.ndarray

    def nodes(self, bins: np.ndarray) -> np.ndarray:
        """The leaf, 0 or 1, that each example falls into."""
        return (bins[:, self.feature] > self.threshold).astype(np.int32)


def pack(tree: int, nodes: np.ndarray, logits: np.ndarray) -> np.ndarray:
    ids = np.stack([np.full_like(nodes, tree), nodes], axis=-1)
    return np.concatenate([ids.view(np.float32), logits[..., None]], axis=-1)


NO_TREE_YET = pack(-1, np.array(0, np.int32), np.array(0, np.float32))


@dataclass
class Ensemble:
    cache: LookupTable | None
    trees: list[Stump] = field(default_factory=list)
    evaluations: int = 0
    """How many times a tree has been applied to an example."""

    async def logits(self, ids: np.ndarray, bins: np.ndarray) -> np.ndarray:
        if self.cache is None:
            rows = np.tile(NO_TREE_YET, (len(ids), 1))
        else:
            rows = await self.cache.find(ids)
        last_tree, nodes, logits = rows[:, 0].view(np.int32), rows[:, 1].view(np.int32), rows[:, 2]
        for number in range(last_tree.min() + 1, len(self.trees)):
            tree, behind = self.trees[number], last_tree < number
            nodes[behind] = tree.nodes(bins[behind])
            logits[behind] += tree.leaves[nodes[behind]]
            self.evaluations += int(behind.sum())
        if self.cache is not None:
            await self.cache.insert(ids, pack(len(self.trees) - 1, nodes, logits))
        return logits

    async def add_tree(self, batches: Dataset, features: int) -> None:
        """One pass gathers [gradient, hessian] sums for each bin of each feature."""
        histogram = Variable(np.zeros((features * BINS, 2)))

        async def gather(ids: np.ndarray, bins: np.ndarray, labels: np.ndarray) -> None:
            chance = 1 / (1 + np.exp(-await self.logits(ids, bins)))
            slopes = np.stack([labels - chance, chance * (1 - chance)], axis=-1)
            cells = bins + BINS * np.arange(features)
            await histogram.scatter_add(cells, np.repeat(slopes[:, None], features, axis=1))

        await batches.map(gather).drain()
        self.trees.append(await best_stump((await histogram.read()).reshape(features, BINS, 2)))


async def best_stump(sums: np.ndarray) -> Stump:
    left = sums.cumsum(axis=1)
    right = left[:, -1:] - left
    gain = sum(side[..., 0] ** 2 / (side[..., 1] + L2) for side in (left, right))
    feature, threshold = np.unravel_index(gain.argmax(), gain.shape)

    # A leaf's value is a Newton step: its gradients over its hessians.
    nodes = (np.arange(BINS) > threshold).astype(np.int32)
    leaves, hessians = Variable(np.zeros(2), np.float32), Variable([L2, L2], np.float32)
    await leaves.scatter_add(nodes, LEARNING_RATE * sums[feature, :, 0])
    await hessians.scatter_add(nodes, sums[feature, :, 1])
    await leaves.scatter_div([0, 1], await hessians.read())
    return Stump(int(feature), int(threshold), await leaves.read())


def load_data() -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
    """(ids, binned features, labels) to train on, and a quarter of them held out."""
    try:
        from sklearn.datasets import load_breast_cancer
    except ModuleNotFoundError:
        raise SystemExit("This example reads its data with: pip install scikit-learn") from None

    features, labels = load_breast_cancer(return_X_y=True)
    held_out, train = np.split(
        np.random.default_rng(0).permutation(len(labels)), [len(labels) // 4]
    )
    edges = np.quantile(features[train], np.arange(1, BINS) / BINS, axis=0)
    bins = (features[:, None] > edges).sum(axis=1)
    return (train, bins[train], labels[train]), (held_out, bins[held_out], labels[held_out])


async def fit(train: tuple[np.ndarray, ...], *, cached: bool = True) -> Ensemble:
    model = Ensemble(LookupTable(np.int64, np.float32, NO_TREE_YET) if cached else None)
    batches = Dataset.from_tensor_slices(train).batch(128)
    for _ in range(ROUNDS):
        await model.add_tree(batches, features=train[1].shape[1])
    return model


async def main() -> None:
    train, (ids, bins, labels) = load_data()
    model = await fit(train)
    print(f"{len(model.trees)} stumps on {len(train[0])} examples")
    print(f"trees applied for each example: {model.evaluations / len(train[0]):.0f}")
    accuracy = np.mean((await model.logits(ids, bins) > 0) == labels)
    print(f"held-out accuracy: {accuracy:.3f} on {len(ids)} examples")


if __name__ == "__main__":
    asyncio.run(main())
