"""How full `pack` fills its rows, and how fast, beside Grain's packers.

The documents are real and uneven: the top-level definitions in Python's standard library, cut into
words and signs. Each contender ends in batches of 8 rows with segment ids and positions.
"""

import re
import sysconfig
from collections import Counter
from functools import partial
from itertools import chain
from pathlib import Path

import grain
import numpy as np

from benchmarks.harness import race, report
from pipeline import Dataset, Vocabulary

OPEN_ROWS = 64
BATCH_SIZE = 8
GRAIN = {
    "concat": [grain.experimental.ConcatThenSplitIterDataset],
    "first_fit": [
        partial(packer, num_packing_bins=OPEN_ROWS, shuffle_bins=False)
        for packer in (
            grain.experimental.FirstFitPackIterDataset,
            grain.experimental.BestFitPackIterDataset,
        )
    ],
}


def documents():
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(library.glob("*.py"))
    texts = [path.read_text(errors="replace") for path in files]
    definitions = chain.from_iterable(re.split(r"\n(?=def |class )", text) for text in texts)
    words = [found for text in definitions if (found := re.findall(r"\w+|\S", text))]
    ids = Vocabulary.from_counts(Counter(chain.from_iterable(words))).sync.find(words)
    return [ids[index] for index in np.random.default_rng(0).permutation(len(ids))]


def ours(docs, length, mode):
    rows = Dataset.from_iterable(docs).pack(length, mode=mode, open_rows=OPEN_ROWS)
    return [batch["segment_ids"] for batch in rows.batch(BATCH_SIZE)]


def theirs(packer, docs, length):
    source = grain.MapDataset.source(docs).map(lambda doc: {"tokens": np.asarray(doc)})
    # Its reading threads only slow a source in memory down.
    source = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    rows = packer(source, length_struct={"tokens": length})
    return [batch["tokens_segment_ids"] for batch in rows.batch(BATCH_SIZE)]


def fill(contender, tokens):
    """The percentage of the rows that is not padding, after checking that no token is missing."""
    segment_ids = np.concatenate(contender())
    if np.count_nonzero(segment_ids) != tokens:
        raise AssertionError(f"{contender} has lost or gained tokens")
    return 100 * tokens / segment_ids.size


def compete(docs, length, mode, form):
    if mode == "first_fit":
        docs = [doc[:length] for doc in docs]
    docs = [doc.tolist() for doc in docs] if form == "lists" else docs
    tokens = sum(map(len, docs))
    contenders = [partial(ours, docs, length, mode)]
    contenders += [partial(theirs, packer, docs, length) for packer in GRAIN[mode]]
    fills = [fill(contender, tokens) for contender in contenders]
    seconds = race(*contenders, rounds=5)

    print(f"{mode}, {len(docs)} {form} in rows of {length}: {tokens / seconds[0]:,.0f} tokens/s")
    report("  full", fills[0], least=97, unit="%")
    report("  Grain's fullest", max(fills[1:]), unit="%")
    report("  against Grain's quickest", min(seconds[1:]) / seconds[0], least=1)


def main():
    docs = documents()
    for mode in GRAIN:
        for length, form in [(512, "arrays"), (2048, "arrays"), (2048, "lists")]:
            compete(docs, length, mode, form)


if __name__ == "__main__":
    main()
