"""Reads the gauges and counters on the Prometheus page of vLLM's servers, during a trial and on both sides of it."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from prometheus_client.parser import text_string_to_metric_families

from llm_bench.backends.http.connection import Pool
from llm_bench.backends.loop import LoopBackend
from llm_bench.records import Reading, now

# The meter that each series becomes.
GAUGES = {
    "vllm:kv_cache_usage_perc": "kv_cache_usage",
    "vllm:num_requests_running": "requests_running",
    "vllm:num_requests_waiting": "requests_waiting",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:spec_decode_num_drafts_total": "drafts",
    "vllm:spec_decode_num_draft_tokens_total": "drafted_tokens",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted_tokens",
}
# Totals over the finished requests, for a server whose steps cannot be recorded.
REQUEST_TIMES = {
    "vllm:request_queue_time_seconds_count": "requests_finished",
    "vllm:request_queue_time_seconds_sum": "queue_time",
    "vllm:request_prefill_time_seconds_sum": "prefill_time",
    "vllm:request_decode_time_seconds_sum": "decode_time",
}
_WHOLE_PAGE = "/metrics"
_FILTERED_EVERY_S, _WHOLE_EVERY_S = 0.25, 1.0  # the whole page costs the server more
_ANSWER_S = 5


def filtered_page(series: Iterable[str]) -> str:
    """Without the slash, another route answers, which ignores the filter and renders every histogram."""
    return "/metrics/?" + "&".join(f"name[]={name}" for name in series)


def over_ranks(gauge: str, values: Iterable[float]) -> float:
    """Counts add up over data-parallel ranks, and the fullest cache stands for all."""
    return max(values) if gauge == "kv_cache_usage" else sum(values)


def scraped(page: str, series: Mapping[str, str], time: float, replica: str) -> list[Reading]:
    # This runs on the loop that stamps tokens, and the page may hold hundreds of histogram lines.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(tuple(series)))
    found: dict[str, list[float]] = defaultdict(list)  # one value for each data-parallel engine
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            if sample.name in series:
                found[series[sample.name]].append(sample.value)
    return [Reading(time, gauge, over_ranks(gauge, values), "scraped", replica) for gauge, values in found.items()]


class Scraper:
    """It reads nothing until it is started, and nothing more if the servers then have no such page."""

    def __init__(self, backend: LoopBackend) -> None:
        self._backend = backend
        self._pools: Sequence[Pool] = ()
        self._readings: list[Reading] = []

    def start(self, pools: Sequence[Pool], series: Mapping[str, str]) -> None:
        self._pools, self._series = pools, series
        # With several API servers, the filter lets nothing through.
        for page, every_s in ((filtered_page(series), _FILTERED_EVERY_S), (_WHOLE_PAGE, _WHOLE_EVERY_S)):
            self._page = page
            self._backend.wait(self._scrape())
            if self._readings:
                self._task = self._backend.loop.create_task(self._keep_scraping(every_s))
                return
        self._pools = ()

    async def _keep_scraping(self, every_s: float) -> None:
        while True:
            await asyncio.sleep(every_s)
            await self._scrape()

    async def _scrape(self) -> None:
        for index, pool in enumerate(self._pools):
            replica = str(index) if len(self._pools) > 1 else ""
            with contextlib.suppress(ConnectionError, TimeoutError, ValueError):
                _, page = await asyncio.wait_for(pool.call("GET", self._page), _ANSWER_S)
                self._readings += scraped(page.decode(), self._series, now(), replica)

    def readings(self) -> list[Reading]:
        if self._pools:
            self._backend.wait(self._scrape())
        return self.gathered_readings()

    def gathered_readings(self) -> list[Reading]:
        readings, self._readings = self._readings, []
        return readings
