"""Mistakes that mypy and pyright must report: an `ignore` that is needless fails their checks."""

from pipeline import Batcher, Dataset, LookupTable, Variable


def double(number: int) -> int:
    return 2 * number


def label(text: str, index: int) -> str:
    return text * index


def double_all(numbers: list[int]) -> list[int]:
    return list(map(double, numbers))


def report(error: Exception, number: int) -> None:
    print(number, error)


class Numbers:
    def process(self, number: int) -> list[int]:
        return [number]

    def write(self, numbers: list[int]) -> None:
        print(numbers)


def wrong_elements(texts: Dataset[str]) -> None:
    texts.map(double)  # type: ignore
    texts.filter(double)  # type: ignore
    texts.take_while(double)  # type: ignore
    texts.flat_map(lambda text: len(text))  # type: ignore
    texts.enumerate().map(label)  # type: ignore
    texts.batch(2, collate=double)  # type: ignore
    texts.batch_by_cost(9, double)  # type: ignore
    texts.map_batch(double_all, 9)  # type: ignore
    texts.map(len, key=double)  # type: ignore
    texts.map(len, on_error=report)  # type: ignore
    texts.unique(key=double)  # type: ignore
    texts.split([0.5, 0.5], key=double)  # type: ignore
    texts.bucket_by_sequence_length(double, [9], [4, 2])  # type: ignore
    texts.group_by_window(double, lambda _, group: group, 2)  # type: ignore
    texts.window_by_time(9, timestamp=double)  # type: ignore
    texts.transform(Numbers)  # type: ignore
    Dataset.from_source(Numbers())  # type: ignore


async def wrong_calls(texts: Dataset[str], table: LookupTable, variable: Variable) -> None:
    await texts.write(Numbers())  # type: ignore
    await Batcher(double_all, 8, collate=list)("text")  # type: ignore
    await variable.sync.read()  # type: ignore
    table.sync.insert("key")  # type: ignore


def wrong_options(texts: Dataset[str]) -> None:
    texts.map(len, executor="threads")  # type: ignore
    texts.map(len, retry=3)  # type: ignore
    texts.map(list).pack(9, mode="best_fit")  # type: ignore
    Dataset.sample_from_datasets([texts], texts)  # type: ignore
