import numpy as np
import pytest

from pipeline import INFINITE, UNKNOWN, Dataset
from tests.conformance.recorded import load


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


@pytest.mark.filterwarnings("ignore:Shard . of . is empty")
@pytest.mark.parametrize("case", load("transforms"))
async def test_results_and_cardinality_are_tensorflows(case):
    source = case["source"]
    dataset = (
        Dataset.range(source["range"])
        if "range" in source
        else Dataset.from_iterable(source["ragged"])
    )
    for method, options in case["ops"]:
        arguments = [len] if method == "bucket_by_sequence_length" else []
        dataset = getattr(dataset, method)(*arguments, **options)
    endless = case["cardinality"] == "infinite"

    assert plain(await dataset.take(20 if endless else -1).collect()) == case["expected"]
    allowed = {"infinite": [INFINITE], "unknown": [UNKNOWN, len(case["expected"])]}
    assert dataset.cardinality() in allowed.get(case["cardinality"], [case["cardinality"]])
