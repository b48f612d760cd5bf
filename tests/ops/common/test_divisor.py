import numpy as np
import pytest

import lanewise as lw
from lanewise.ops.common.divisor import Divisor


@lw.kernel
def divide(numbers, divisor, results):
    i = lw.thread_idx.x
    results[0, i], results[1, i] = divisor.divmod(numbers[i])


@pytest.mark.parametrize("value", [1, 2, 3, 7, 641, 2**16 + 1, 2**30, 2**30 + 1, 2**31 - 1])
def test_it_divides_as_python_does(machine, value):
    last = (2**31 - 1) // value * value
    numbers = np.array([0, 1, value - 1, value, last - 1, last, 2**31 - 2, 2**31 - 1], np.int32)
    results = np.zeros((2, len(numbers)), np.int32)
    machine.run(divide[1, len(numbers)], numbers, Divisor.of(value), results)
    np.testing.assert_array_equal(results, np.divmod(numbers, value))
