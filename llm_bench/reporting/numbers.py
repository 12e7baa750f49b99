"""A value as people read it: three significant digits, in a unit that suits its size."""

from __future__ import annotations

import math
import time

_MIB, _GIB = 1 << 20, 1 << 30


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
    return f"{share:.1%}" if abs(share) < 0.0995 else f"{share:,.0%}"


def show_ratio(ratio: float, low: float, high: float) -> str:
    """All three have the same decimals, and the interval is rounded outwards."""
    decimals = max(2, 1 - math.floor(math.log10(ratio))) if 0 < ratio < math.inf else 2
    scale = 10**decimals
    top = f"{math.ceil(high * scale - 1e-6) / scale:.{decimals}f}" if high < 1e6 else "inf"
    bottom = f"{math.floor(low * scale + 1e-6) / scale:.{decimals}f}" if low < math.inf else "inf"
    return f"{ratio:.{decimals}f} [{bottom}, {top}]"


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
