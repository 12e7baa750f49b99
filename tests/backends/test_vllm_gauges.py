"""The engine's gauges, from a server's Prometheus page and from a stat logger."""

from types import SimpleNamespace

from llm_bench.backends.http.scraping import GAUGES, scraped
from llm_bench.backends.vllm.gauges import GaugeLogger

PAGE = """\
# HELP vllm:num_requests_running Number of requests in model execution batches.
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="a } 9"} 3.0
vllm:num_requests_running{engine="1",model_name="a } 9"} 4.0 1700000000000
vllm:num_requests_waiting 2
vllm:num_requests_waiting_by_reason{reason="capacity"} 50.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 5e-1
# TYPE vllm:num_preemptions_total counter
vllm:num_preemptions_total{engine="0"} 6.0
vllm:num_preemptions_created{engine="0"} 1.7e9
"""


def test_counts_add_up_over_the_engines_and_the_fullest_cache_stands_for_all():
    values = {reading.meter: reading.value for reading in scraped(PAGE, GAUGES, 1.0, "")}
    assert values == {"requests_running": 7, "requests_waiting": 2, "kv_cache_usage": 0.5, "preemptions": 6}


def test_in_process_the_ranks_are_combined_in_the_same_way():
    logger = GaugeLogger(ranks=2)
    for rank, usage, running in [(0, 0.25, 3), (1, 0.5, 4), (0, 0.25, 5)]:
        stats = SimpleNamespace(kv_cache_usage=usage, num_running_reqs=running, num_waiting_reqs=1)
        logger.record(stats, None, engine_idx=rank)
    last = {reading.meter: reading.value for reading in logger.drain()}
    assert last == {"requests_running": 9, "requests_waiting": 2, "kv_cache_usage": 0.5, "preemptions": 0}
