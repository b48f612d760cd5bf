import pytest
from numerics import FORMATS

import lanewise as lw


@pytest.mark.parametrize("dtype", [dtype for dtype in FORMATS if dtype is not lw.e8m0], ids=str)
def test_the_bounds_of_a_float_type_are_its_largest_numbers(dtype):
    assert (dtype.lowest, dtype.highest) == (-FORMATS[dtype].largest, FORMATS[dtype].largest)
    with pytest.raises(TypeError, match="only integer types wrap"):
        dtype.wrap(1)
