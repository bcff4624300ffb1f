"""Building and comparing arrays exactly."""

import numpy as np


def recorded_array(array):
    """An array in the format of the conformance cases."""
    if array["dtype"] == "str":
        return np.array(array["data"], object).reshape(array["shape"])
    data = [float(each) if isinstance(each, str) else each for each in array["data"]]
    return np.array(data, array["dtype"]).reshape(array["shape"])


def assert_same(actual, expected):
    """Equal in dtype, shape and value. Zeros must have the same sign; any NaN equals another."""
    if expected.dtype == object and not expected.ndim:
        assert type(actual) is type(expected[()])
        actual = np.array(actual, object)
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual)[zeros], np.signbit(expected)[zeros])
