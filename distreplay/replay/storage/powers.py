"""x^a for a whole array, in a loop that is vectorised. The C library takes one number at a time."""

import math

import numpy as np

from distreplay.core.jit import kernel

_ODD = tuple(2 / k for k in range(21, 0, -2))  # log((1 + s) / (1 - s)) = s · this polynomial of s², for |s| < 0.172
_EXP = tuple(1 / math.factorial(k) for k in range(13, -1, -1))  # exp(r), for |r| < 0.347
_ROOT_HALF = np.float64(0.5**0.5).view(np.int64).item()
_WHOLE = 1.5 * 2.0**52  # adding it rounds to a whole number, and leaves that in the lowest bits
_WHOLE_BITS = np.float64(_WHOLE).view(np.int64).item()
_LN2 = math.log(2)
_LEAST, _MOST = 1e-300, 1e300


@kernel(error_model="numpy", fastmath={"contract"})
def raise_to(values: np.ndarray, a: float) -> None:
    """Raise contiguous values of 0 or more to the power `a` in place, to 13 digits. Zero stays zero for any `a`."""
    if a == 1:
        return
    unusual = False
    for i in range(len(values)):
        unusual |= (values[i] != 0) & ((values[i] < _LEAST) | (values[i] > _MOST))
    if unusual or not 0 <= a < 1:
        for i in range(len(values)):
            values[i] = values[i] ** a if values[i] else 0.0
        return
    for i in range(len(values)):
        # x = m · 2^e, with m between √½ and √2.
        bits = np.float64(values[i]).view(np.int64)
        e = (bits - _ROOT_HALF) >> 52
        m = np.int64(bits - (e << 52)).view(np.float64)
        s = (m - 1) / (m + 1)
        log2 = np.int64(_WHOLE_BITS + e).view(np.float64) - _WHOLE + s * _polynomial(_ODD, s * s) * (1 / _LN2)
        # x^a = 2^n · exp(r), with n whole.
        rounded = a * log2 + _WHOLE
        r = (a * log2 - (rounded - _WHOLE)) * _LN2
        scale = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
        values[i] = _polynomial(_EXP, r) * scale if values[i] else 0.0


@kernel(inline="always")
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for k in range(len(coefficients)):
        total = total * x + coefficients[k]
    return total
