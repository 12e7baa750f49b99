"""The sizes of steps that a calibration has met, and which steps lie outside them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from llm_bench.forecast.fitting import FEWEST_STEPS, Steps
from llm_bench.store.run_record import Ranges
from llm_bench.store.stored import Array

_MOST_OUTSIDE = 0.01  # of the steps' time
_KINDS = ("only decode", "prefill")


class _Size(NamedTuple):
    """A step may be `reach` times beyond either end of the range, where sizes below `small` are all alike."""

    words: str
    reach: float
    small: float


# Attention's time is linear in its sums, so those can be taken further than the sizes at which kernels change.
_SIZES = {
    "tokens": _Size("tokens", 1.25, 16),
    "requests": _Size("requests", 1.25, 2),
    "context": _Size("tokens of context over their decoding requests", 2, 1024),
    "request_context": _Size("tokens of context for each decoding request", 2, 128),
    "pairs": _Size("pairs of tokens in their prefill", 2, 16_384),
    "prefill_context": _Size("tokens of context for each prompt token", 2, 128),
}


def sizes_of(shapes: Array) -> dict[str, Array]:
    """NaN where a size does not apply."""
    prompts, tokens, pairs, decoding, context = shapes.T
    with np.errstate(invalid="ignore", divide="ignore"):
        own = tokens + decoding, prompts + decoding, context, context / decoding, pairs, pairs / tokens
    return dict(zip(_SIZES, own, strict=True))


def ranges_of(steps: Steps) -> list[Ranges]:
    """For each kind of step. A kind with too few steps has none."""
    return [
        {
            name: (float(np.nanmin(size)), float(np.nanmax(size)))
            for name, size in sizes_of(kind.shapes).items()
            if len(kind.seconds) >= FEWEST_STEPS and not np.isnan(size).all()
        }
        for kind in steps.kinds
    ]


def why_outside(steps: Steps, ranges: list[Ranges]) -> str:
    """What to calibrate, if more than a trifle of these steps' time rests on sizes that were never measured."""
    outside_s, reasons = 0.0, {}
    for words, kind, known in zip(_KINDS, steps.kinds, ranges, strict=True):
        is_outside = np.zeros(len(kind.seconds), bool)
        for name, sizes in sizes_of(kind.shapes).items():
            size, (low, high) = _SIZES[name], known.get(name, (np.inf, -np.inf))
            above, below = sizes > size.reach * high + size.small, sizes < low / size.reach - size.small
            is_outside |= above | below
            if name not in known and above.any():
                which = f"steps that {words}" if not known else "steps that both prefill and decode"
                reasons[f"{which}, and the calibration has too few of those"] = np.inf
                continue
            for mask, bound, worst, had in (above, "up to", np.max, high), (below, "as few as", np.min, low):
                if mask.any():
                    reason = f"steps that {words} with {bound} {worst(sizes[mask]):,.0f} {size.words}"
                    reasons[f"{reason}, and the calibration ends at {had:,.0f}"] = kind.seconds[mask].sum()
        outside_s += kind.seconds[is_outside].sum()
    if outside_s <= _MOST_OUTSIDE * steps.seconds.sum():
        return ""
    return (
        f"there is no forecast, since it needs {max(reasons, key=reasons.__getitem__)}. Run scenario=calibrate with "
        "these settings and enough scenario.budget_s."
    )
