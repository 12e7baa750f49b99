"""scenario.clients: several processes send what one would."""

import numpy as np
import pytest

from llm_bench.backends.http.connection import DelayedAcks
from tests.helpers import error_of, figure, in_process, measured_requests, raw, wait_for
from tests.launch.test_faults import alive, family, running
from tests.processes import started_with
from tests.virtual import VirtualEngine

pytestmark = pytest.mark.slow
SERVE = "scenario=serve", "scenario.warmup=0", "workload.output_len=4", "workload.seed=1"


def most_at_once(log):
    arrived = np.sort(log["arrived"])
    return (np.arange(1, len(log) + 1) - np.searchsorted(np.sort(log["last"]), arrived)).max()


@pytest.mark.timing
def test_two_clients_send_the_requests_of_one_at_the_same_times(paced, tmp_path):
    keys = "scenario.rate=100", "scenario.num_requests=100", "workload.input_spread=0.5", "workload.reuse_prompts=true"
    tables, bodies = [], []
    for clients in (1, 2):
        server = paced("--log-requests")
        results = in_process(tmp_path / str(clients), *server.overrides, *SERVE, *keys, f"scenario.clients={clients}")
        tables.append(measured_requests(results).sort_values("request"))
        bodies.append(server.log().sort_values("request")["body"].tolist())
    one, two = tables
    assert bodies[0] == bodies[1] and np.diff(one["due_s"]) == pytest.approx(np.diff(two["due_s"]), abs=1e-6)
    assert two["client"].value_counts().between(35, 65).tolist() == [True, True] and one["client"].isna().all()
    origin = next(iter(results.records.values())).monotonic_origin_s
    late_s = two["first_s"].to_numpy() + origin - server.log().sort_values("request")["first"].to_numpy()
    assert late_s.min() > -1e-6 and np.median(late_s) < 0.02


@pytest.mark.timing
def test_clients_share_one_cap_and_carry_conversations_and_timeouts(paced, tmp_path):
    server = paced("--fault", "stall")
    keys = "scenario.concurrency=5", "scenario.num_requests=20", "workload.turns=2", "scenario.timeout_s=0.5"
    results = in_process(tmp_path, *server.overrides, *SERVE, *keys, "scenario.clients=3")
    requests = measured_requests(results)
    assert requests["status"].value_counts().to_dict() == {"ok": 16, "timeout": 4}
    assert most_at_once(server.log()) == 5 and requests["prompt_tokens"].max() > 2 * 128


@pytest.mark.extended
def test_clients_find_out_a_dialect_and_stop_a_probe(paced, quirky, tmp_path):
    strict = in_process(tmp_path / "a", *quirky("strict").overrides, *SERVE, "scenario.clients=2")
    assert strict.ok and figure(strict, "requests_ok") == 104 == len(measured_requests(strict))
    keys = "scenario=capacity", "scenario.slo.ttft=0.2", "scenario.rate=400", "scenario.max_probes=1"
    results = in_process(tmp_path / "b", *paced("--slots", 2).overrides, *keys, "scenario.clients=2")
    assert "cancelled" in set(raw(results, "requests.csv")["status"])


def test_a_client_that_dies_fails_the_launch_and_none_is_left_running(paced, tmp_path):
    server = paced()
    keys = "scenario.duration_s=600", "scenario.clients=2", f"output_dir={tmp_path}"
    with running(*server.overrides, *SERVE, *keys) as command:
        wait_for(lambda: len(server.log()) > 10, 60)
        processes = family(command)
        started_with("client_process", processes)[0].kill()
        assert command.wait(60) == 1 and not alive(processes)
    assert "of scenario.clients died" in (tmp_path / "runs.csv").read_text()


def test_an_engine_in_this_process_takes_no_clients(tmp_path):
    results = in_process(tmp_path, "scenario=serve", "scenario.clients=2", backend=VirtualEngine())
    assert "scenario.clients=2 is unsupported" in error_of(results)


@pytest.mark.timing
@pytest.mark.parametrize("nagle", [True, False])
def test_a_server_that_waits_for_acknowledgements_is_not_kept_waiting(paced, tmp_path, nagle):
    server = paced("--itl-ms", 12, *(["--nagle"] if nagle else []))
    keys = "scenario.concurrency=16", "scenario.num_requests=64", "workload.output_len=40"
    verdicts, judge = [], DelayedAcks.judge
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DelayedAcks, "judge", lambda self, *args: (judge(self, *args), verdicts.append(self.is_harmless)))
        results = in_process(tmp_path, *server.overrides, *SERVE, *keys)
    assert figure(results, "output_tokens") == 64 * 40 and verdicts[-1] != nagle
