import numpy as np
import pytest

from pipeline import LookupTable
from tests.conformance.recorded import load
from tests.state.arrays import assert_same, recorded_array


@pytest.mark.parametrize("case", load("lookup"), ids=lambda case: case["key_dtype"])
async def test_table_gives_what_tensorflow_gave(case):
    default = np.zeros(case["value_shape"], case["value_dtype"])
    table = LookupTable(case["key_dtype"], case["value_dtype"], default)

    for step in case["steps"]:
        if step["do"] == "size":
            assert await table.size() == step["expected"]
            continue
        keys = recorded_array(step["keys"])
        if step["do"] == "insert":
            await table.insert(keys, recorded_array(step["values"]))
        elif step["do"] == "remove":
            await table.remove(keys)
        else:
            found = await table.find(keys, recorded_array(step["default"]))
            assert_same(found, recorded_array(step["expected"]))
