import pytest

from pipeline import Vocabulary
from tests.conformance.recorded import load


@pytest.mark.parametrize("case", load("vocabulary"), ids=lambda case: case["num_oov_buckets"])
async def test_buckets_are_those_that_tensorflow_chose(case):
    vocab = Vocabulary(case["vocabulary"], num_oov_buckets=case["num_oov_buckets"])

    assert (await vocab.find(case["keys"])).tolist() == case["expected"]
    assert [await vocab.find(key) for key in case["keys"]] == case["expected"]
    assert await vocab.size() == len(case["vocabulary"]) + case["num_oov_buckets"]
