"""Tensors and reports as data that strict JSON can hold."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


def plain(data: Any) -> Any:
    """Data that strict JSON can hold: NaN, infinities, complex numbers and bytes become text."""
    if isinstance(data, np.ndarray | np.generic):
        exact = data.dtype.kind in "biu" or (data.dtype.kind == "f" and np.isfinite(data).all())
        return data.tolist() if exact else plain(data.tolist())
    if isinstance(data, dict):
        return {key: plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(plain, data))
    if isinstance(data, bytes):
        return data.decode(errors="backslashreplace")
    inexpressible = isinstance(data, float) and not math.isfinite(data)
    return str(data) if inexpressible or isinstance(data, complex) else data
