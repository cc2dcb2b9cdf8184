"""The arithmetic of each quantisation recipe, in NumPy's f32."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# These recipes multiply by a reciprocal instead of dividing, both for the scale and for each
# element.
BY_RECIPROCAL = ("deepgemm", "aiter")


def exponent_above(values: Floats) -> NDArray[Any]:
    """The least e for which 2**e is at least the value."""
    fraction, exponent = np.frexp(values.astype(np.float64))
    return np.where(values == 0, -1000, exponent - (fraction == 0.5))


def scales_of(largest: Floats, block: str, recipe: str, option: str, bound: np.float32) -> Floats:
    """The scale of each block."""
    one = np.float32(1)
    if block == "mx":
        if recipe == "mx-floor":
            exponent = np.floor(np.log2(largest.astype(np.float64))) - np.floor(np.log2(bound))
        else:
            exponent = exponent_above(largest * (one / bound))
        powers = np.exp2(np.clip(exponent, -127, 127).astype(np.float64))
        found: Floats = np.where(np.isfinite(largest), powers, np.nan).astype(np.float32)
        return found
    floored = np.maximum(largest, np.float32(1e-4 if recipe.startswith("deep") else 1e-10))
    multiplies = recipe in BY_RECIPROCAL
    scales: Floats = floored * (one / bound) if multiplies else np.divide(floored, bound)
    if option == "power-of-two":
        powers = np.exp2(exponent_above(scales).astype(np.float64)).astype(np.float32)
        return np.where(np.isfinite(scales), powers, scales)
    return scales


def scaled(values: Floats, scales: Floats, recipe: str, bound: np.float32) -> Floats:
    """The elements, just before they are rounded to fp8."""
    quotients = values * (np.float32(1) / scales) if recipe in BY_RECIPROCAL else values / scales
    return np.asarray(np.clip(quotients, -bound, bound), np.float32)
