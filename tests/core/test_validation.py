import re

import numpy as np
import pytest

from distreplay.core.errors import InputError
from distreplay.core.validation import number, whole


@pytest.mark.parametrize("check", [number, whole])
@pytest.mark.parametrize(
    ("value", "bounds", "message"),
    [
        (4097, {"most": 4096}, "at most 4,096, not 4,097"),
        (np.int64(10**10), {"most": 2**20}, "at most 1,048,576, not 10,000,000,000"),
        (2**63, {"most": 2**63 - 1}, "at most 9,223,372,036,854,775,807, not 9,223,372,036,854,775,808"),
        (125 * 10**28, {"most": 10}, "at most 10, not 1.25e+30"),
        pytest.param(10**400, {}, "at most 1.79769e+308, not 1e+400", id="beyond floats"),
        pytest.param(-(10**5000), {"least": 0}, "at least 0, not -1e+5000", id="beyond str"),
    ],
)
def test_a_number_out_of_range_is_refused_with_its_limit(check, value, bounds, message):
    with pytest.raises(InputError, match=re.escape(f"size must be {message}.")):
        check("size", value, **bounds)


@pytest.mark.parametrize("check", [number, whole])
def test_the_bounds_are_allowed_and_none_is_where_it_is_optional(check):
    for value in (1, np.uint8(8), None):
        check("size", value, least=1, most=8, optional=True)
    check("seed", 2**128)
    for value in (None, True, "1", np.nan, np.float32("inf")):
        with pytest.raises(InputError, match="size must be a"):
            check("size", value)
