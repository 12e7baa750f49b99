"""A value as people read it: three significant digits, in a unit that suits its size."""

from __future__ import annotations

import math
import time

_MIB, _GIB = 1 << 20, 1 << 30
_SMALL_SHARE = 0.0995  # a smaller one gets a further decimal


def show(value: float | None, unit: str) -> str:
    if value is None or math.isnan(value):
        return ""
    if unit == "share":
        return percent_of_whole(value)
    value, unit = _scaled(value, unit)
    number = f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return number if unit in ("count", "currency") else f"{number} {unit}"


def percent_of_whole(share: float) -> str:
    """Rounding never hides that some are missing."""
    return f"{min(share, 0.999) if share < 1 else share:.1%}"


def percent(share: float) -> str:
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.1%}" if abs(share) < _SMALL_SHARE else f"{share:,.0%}"


def rounded_ratio(ratio: float, low: float, high: float) -> tuple[int, float, float]:
    """The decimals, and the interval rounded outwards to them. A sentence and a table must show the same one."""
    decimals = max(2, 1 - math.floor(math.log10(ratio))) if 0 < ratio < math.inf else 2
    decimals += abs(ratio - 1) < _SMALL_SHARE
    scale = 10**decimals
    bottom = math.floor(low * scale + 1e-6) / scale if low < math.inf else math.inf
    return decimals, bottom, math.ceil(high * scale - 1e-6) / scale if high < 1e6 else math.inf


def show_ratio(ratio: float, low: float, high: float) -> str:
    decimals, low, high = rounded_ratio(ratio, low, high)
    return f"{ratio:.{decimals}f} [{low:.{decimals}f}, {high:.{decimals}f}]"


def show_time(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix_time))


def _scaled(value: float, unit: str) -> tuple[float, str]:
    if unit.startswith("bytes"):
        size, name = (_GIB, "GiB") if value >= _GIB else (_MIB, "MiB")
        return value / size, unit.replace("bytes", name)
    if unit != "s" or value >= 1:
        return value, unit
    if value >= 1e-3 or value == 0:
        return value * 1e3, "ms"
    return value * 1e6, "µs"
