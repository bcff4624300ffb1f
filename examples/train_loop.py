"""Train a softmax classifier in numpy on scikit-learn's handwritten digits.

The batches are plain numpy arrays, so another framework takes them as they are:

    for images, labels in batches:  # PyTorch
        loss = cross_entropy(model(torch.from_numpy(images)), torch.from_numpy(labels))

    for images, labels in batches:  # JAX
        params = train_step(params, jnp.asarray(images), jnp.asarray(labels))
"""

import numpy as np
from sklearn.datasets import load_digits

from pipeline import Dataset

EPOCHS = 10
LEARNING_RATE = 0.5


def add_noise(batch: tuple[np.ndarray, np.ndarray], rng: np.random.Generator):
    images, labels = batch
    return images + rng.normal(0, 0.05, images.shape).astype(np.float32), labels


class Softmax:
    def __init__(self, features: int, classes: int) -> None:
        self.weights = np.zeros((features, classes), np.float32)

    def predict(self, images: np.ndarray) -> np.ndarray:
        logits = images @ self.weights
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def learn(self, images: np.ndarray, labels: np.ndarray) -> float:
        """Take one step of gradient descent, and return the loss before it."""
        gradient, truth = self.predict(images), (np.arange(len(labels)), labels)
        loss = -np.log(gradient[truth]).mean()
        gradient[truth] -= 1
        self.weights -= LEARNING_RATE * images.T @ gradient / len(labels)
        return float(loss)


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    rows = Dataset.from_tensor_slices((images.astype(np.float32) / 16, labels))
    train, held_out = rows.split([0.8, 0.2])
    batches = train.shuffle(len(images), seed=0).batch(32).random_map(add_noise, seed=0).prefetch()
    model = Softmax(images.shape[1], classes=10)

    for epoch in range(1, EPOCHS + 1):  # Each run of `batches` is shuffled anew.
        loss = np.mean([model.learn(*batch) for batch in batches])
        hits = [model.predict(x).argmax(axis=1) == y for x, y in held_out.batch(256)]
        print(
            f"epoch {epoch:2}: loss {loss:.3f}, held-out accuracy {np.concatenate(hits).mean():.3f}"
        )


if __name__ == "__main__":
    main()
