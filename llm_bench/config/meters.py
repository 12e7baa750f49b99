"""The keys under `meters`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

import msgspec

from llm_bench.config.limits import Wait
from llm_bench.config.options import NonNegative, Positive, Text, Whole
from llm_bench.errors import UsageError


@dataclass
class Meters:
    energy: bool = True
    memory: bool = True
    gpus: Whole | Text | list[Whole | Text] | None = None
    interval_s: Annotated[float, msgspec.Meta(ge=0.01, le=1)] = 0.1
    min_window_s: Positive = 1.0
    idle_s: Wait = 1.1
    rapl_dir: Text = "/sys/class/powercap/intel-rapl/subsystem"
    country: Text | None = None
    grid_intensity: NonNegative | None = None  # grams of CO2e per kWh
    price_per_kwh: NonNegative | None = None
    price_per_hour: Positive | None = None  # of one replica

    def __post_init__(self) -> None:
        if self.country and self.grid_intensity is not None:
            raise UsageError("set meters.country or meters.grid_intensity, not both")
        self.intensity()  # refuses an unknown country

    def intensity(self) -> float | None:
        """Grams of CO2e per kWh, as given or looked up for the country."""
        if self.country is None:
            return self.grid_intensity
        from codecarbon.input import DataSource

        # codecarbon would fall back to the world's average without a word.
        mix = DataSource().get_global_energy_mix_data().get(self.country.upper(), {})
        if not mix.get("carbon_intensity"):
            raise UsageError(f"bad value meters.country={self.country!r}: expected an ISO code such as FRA or USA")
        return float(mix["carbon_intensity"])
