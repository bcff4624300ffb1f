import pytest

from pipeline import Variable
from tests.conformance.recorded import load
from tests.state.arrays import assert_same, recorded_array

ERRORS = {"index": IndexError, "shape": ValueError, "zero_division": ZeroDivisionError}


@pytest.mark.parametrize("case", load("scatter"), ids=lambda case: case["op"])
async def test_scatter_gives_what_tensorflow_gave(case):
    initial = recorded_array(case["initial"])
    variable = Variable(initial)
    scatter = getattr(variable, f"scatter_{case['op']}")
    arguments = recorded_array(case["indices"]), recorded_array(case["updates"])

    if "error" in case:
        with pytest.raises(ERRORS[case["error"]]):
            await scatter(*arguments)
        assert_same(await variable.read(), initial)
    else:
        await scatter(*arguments)
        assert_same(await variable.read(), recorded_array(case["expected"]))
