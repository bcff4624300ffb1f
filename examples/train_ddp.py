"""Train a small network on handwritten digits, with DistributedDataParallel on this machine.

    python examples/train_ddp.py digits.pt --ranks 2

Kill it at any moment and run it again: it goes on from its checkpoint, with the very losses of an
unbroken run. With another number of ranks, or another batch size, the ranks share out the rest
of the epoch. Delete the checkpoint to start afresh.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

from pipeline import Dataset
from pipeline.torch import Loader

SAVE_EVERY = 5


def add_noise(sample: dict, rng: np.random.Generator) -> dict:
    return sample | {"image": sample["image"] + 0.05 * rng.standard_normal(64, np.float32)}


def batches(num_ranks: int, rank: int, batch_size: int) -> Dataset:
    images, labels = load_digits(return_X_y=True)
    digits = {"id": np.arange(len(labels)), "image": np.float32(images / 16), "label": labels}
    return (
        Dataset.from_tensor_slices(digits)
        .shuffle(seed=0)
        .distribute(num_ranks, rank)
        .random_map(add_noise, seed=0)
        .batch(batch_size)
        .prefetch(2)
    )


def save(checkpoint: dict, path: Path) -> None:
    """Replace the file in one step, so that a kill leaves the last checkpoint whole."""
    torch.save(checkpoint, draft := path.with_name(f"{path.name}.draft"))
    draft.replace(path)


def train(rank: int, options: argparse.Namespace, rendezvous: str) -> None:
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=options.ranks)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    dataset = batches(options.ranks, rank, options.batch_size)
    loader = Loader(dataset, state={"network": network, "optimizer": optimizer})

    step = 0
    if options.checkpoint.exists():  # Rank 0 wrote it, and it fits every rank.
        checkpoint = torch.load(options.checkpoint)
        loader.load_state_dict(checkpoint["loader"])
        step = checkpoint["step"]

    for epoch in range(loader.epoch, options.epochs):
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1

            line = f"epoch {epoch} step {step} rank {rank} loss {loss.item()}"
            ids = f" ids {batch['id'].tolist()}" if options.show_ids else ""
            os.write(sys.stdout.fileno(), f"{line}{ids}\n".encode())  # Whole, among other ranks'.
            if rank == 0 and step % SAVE_EVERY == 0:
                save({"step": step, "loader": loader.state_dict()}, options.checkpoint)

    if rank == 0:
        save({"step": step, "loader": loader.state_dict()}, options.checkpoint)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16, help="on each rank")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--show-ids", action="store_true", help="list the samples of each batch")
    options = parser.parse_args()

    # The ranks find one another through a file, and talk on loopback. Under torchrun, leave this
    # out, and call init_process_group with the backend alone.
    linux = sys.platform == "linux"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if linux else "lo0")
    with tempfile.TemporaryDirectory() as folder:
        arguments = options, Path(folder, "rendezvous").as_uri()
        method = "fork" if linux else "spawn"  # A forked rank need not import PyTorch again.
        torch.multiprocessing.start_processes(train, arguments, options.ranks, start_method=method)


if __name__ == "__main__":
    main()
