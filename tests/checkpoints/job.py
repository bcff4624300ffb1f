"""A job for the tests to kill: `python -m tests.checkpoints.job CHECKPOINT [LARGEST_FILE]`."""

import asyncio
import json
import resource
import sys

import numpy as np

from pipeline import Dataset, Variable, Vocabulary


class Results(list):
    def state_dict(self):
        return list(self)

    def load_state_dict(self, state):
        self[:] = state


def words(source):
    for i in range(100):
        yield f"w{(source * i) % 211}"


async def main(checkpoint, largest_file=None):
    if largest_file is not None:  # Writing beyond it fails as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(largest_file), int(largest_file)))
    vocabulary, counts, results = Vocabulary(), Variable(np.zeros(211, "int64")), Results()

    async def count(number):
        await counts.scatter_add(number, 1)
        await asyncio.sleep(0)
        return number

    dataset = (
        Dataset.range(12)
        .parallel_interleave(words, 4, resume="replay")
        .shuffle(50, seed=1)
        .map(vocabulary.add)
        .map(count, 8)
        .batch(16)
        .prefetch(4)
    )
    state = {"vocabulary": vocabulary, "counts": counts, "results": results}
    async with dataset.open(checkpoint=checkpoint, state=state) as stream:
        async for batch in stream:
            results.append(batch.tolist())
            print(len(results), flush=True)
            await stream.save()
    tokens = await vocabulary.tokens(np.arange(await vocabulary.size()))
    print(json.dumps([results, (await counts.read()).tolist(), tokens.tolist()]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
