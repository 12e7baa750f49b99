"""backend.proxy and backend.verify_tls. The host gpu.example is known only to the proxy, which goes to loopback."""

import os
import socket
from base64 import b64encode

import pytest
import trustme

import llm_bench
from tests.helpers import QUIET, cli, error_of, figure, in_process, measured_requests, snapshot, spec_of
from tests.proxy_server import Proxy

LOAD = "scenario=serve", "scenario.num_requests=8", "scenario.concurrency=4", "scenario.warmup=0"
SHORT = *LOAD, "workload.output_len=2"
LOGIN, IN_URL = "ann:p@ss/w0rd-of-ann", "ann:p%40ss%2Fw0rd-of-ann"
SCHEMES = pytest.mark.parametrize("scheme", ["http", "https"])


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def proxy():
    proxies = []

    def start(**keys):
        proxies.append(Proxy(**keys))
        return proxies[-1]

    yield start
    for each in proxies:
        each.stop()


@pytest.fixture
def server_of(paced, tmp_path_factory, monkeypatch):
    """A paced server. Under https, its certificate is for gpu.example."""

    def start(scheme, *flags, is_trusted=True):
        folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
        authority.issue_cert("gpu.example").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        authority.cert_pem.write_to_path(folder / "ca.pem")
        if is_trusted:
            monkeypatch.setenv("SSL_CERT_FILE", str(folder / "ca.pem"))
        return paced(*flags, *(["--certificate", folder / "server.pem"] if scheme == "https" else []))

    return start


@pytest.fixture
def closed_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


def behind(server, proxy_url):
    url = server.url.replace("127.0.0.1", "gpu.example")
    return "backend=openai", f"backend.base_url={url}", f"backend.proxy='{proxy_url}'"


@pytest.mark.timing
@SCHEMES
@pytest.mark.parametrize("clients", [1, 2])
def test_the_figures_through_a_proxy_are_the_servers_and_hold_no_handshake(server_of, proxy, tmp_path, scheme, clients):
    server, slow = server_of(scheme, "--ttft-ms", 40, "--itl-ms", 8), proxy(tunnel_s=0.2)
    keys = "workload.output_len=17", f"scenario.clients={clients}"
    results = in_process(tmp_path, *behind(server, slow.url), *LOAD, *keys)
    log = server.log()
    assert len(measured_requests(results)) == len(log) == 8
    assert figure(results, "ttft", "p50") == pytest.approx((log["first"] - log["arrived"]).median(), abs=0.01)
    assert figure(results, "ttft", "max") < 0.2
    assert figure(results, "tpot", "p50") == pytest.approx(0.008, rel=0.1)
    assert {method for method, _ in slow.heads} == ({"CONNECT"} if scheme == "https" else {"GET", "POST"})


@SCHEMES
def test_the_login_goes_only_to_the_proxy_and_the_key_only_through_tls(server_of, proxy, tmp_path, monkeypatch, scheme):
    monkeypatch.setenv("MY_KEY", "sk-for-the-server")
    server, guarded = server_of(scheme, "--api-key", "sk-for-the-server", "--log-requests"), proxy(login=LOGIN)
    keys = behind(server, f"http://{IN_URL}@{guarded.address}")
    assert in_process(tmp_path, *keys, *SHORT, "backend.api_key_env=MY_KEY").ok
    assert not any("proxy-authorization" in headers for headers in server.log()["headers"])
    assert (b"sk-for-the-server" in guarded.seen) == (scheme == "http")


def test_embeddings_go_through_the_proxy(answering, proxy, tmp_path):
    server, plain = answering(), proxy()
    assert in_process(tmp_path, *behind(server, plain.url), *LOAD, "workload.task=embed").ok
    assert sum(target.endswith("/v1/embeddings") for _, target in plain.heads) == len(server.bodies) == 8


@pytest.mark.slow
@pytest.mark.parametrize("scheme, by_name", [("http", False), ("https", True)])
def test_the_login_reaches_no_file_and_no_message(server_of, proxy, tmp_path, monkeypatch, scheme, by_name):
    server, outputs = server_of(scheme), ""
    for login, status in (("ann:another", 1), (LOGIN, 0)):  # a refusal quotes what the proxy was given
        url = f"http://{IN_URL}@{proxy(login=login).address}"
        if by_name:
            monkeypatch.setenv("HTTPS_PROXY", url)
        keys = behind(server, "${oc.env:HTTPS_PROXY}" if by_name else url)
        done = cli(*keys, *SHORT, *QUIET, f"output_dir=out{status}", cwd=tmp_path)
        assert done.returncode == status
        outputs += done.stdout + done.stderr
    assert "HTTP 407" in outputs and "Check backend.proxy" in " ".join(outputs.split())
    assert (tmp_path / "out0/report.html").exists()
    everything = b"".join(snapshot(tmp_path).values()) + outputs.encode()
    assert b"w0rd-of-ann" not in everything and b64encode(LOGIN.encode())[:-4] not in everything


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "http_proxy", "ALL_PROXY"])
def test_a_proxy_in_the_environment_is_named_and_never_used(proxy, closed_port, tmp_path, monkeypatch, variable):
    unused = proxy()
    monkeypatch.setenv(variable, unused.url)
    error = error_of(in_process(tmp_path, "backend=openai", f"backend.base_url=https://{closed_port}"))
    assert f"backend.proxy=${{oc.env:{variable}}}" in error and not unused.heads


@SCHEMES
def test_a_dead_proxy_and_a_dead_server_behind_one_are_told_apart(proxy, closed_port, tmp_path, scheme):
    keys = "backend=openai", f"backend.base_url={scheme}://{closed_port}"
    dead = error_of(in_process(tmp_path / "a", *keys, f"backend.proxy=http://{closed_port}"))
    assert f"(through the proxy http://{closed_port}): Connection refused. Check backend.proxy" in dead
    behind_one = error_of(in_process(tmp_path / "b", *keys, f"backend.proxy={proxy().url}"))
    assert "HTTP 502" in behind_one and "backend.proxy" in behind_one


@pytest.mark.parametrize("is_trusted, clients", [(True, 1), (False, 2)], ids=["another name", "unknown authority"])
def test_a_bad_certificate_names_the_key_that_accepts_it(server_of, tmp_path, is_trusted, clients):
    keys = *server_of("https", is_trusted=is_trusted).overrides, *SHORT, f"scenario.clients={clients}"
    error = error_of(in_process(tmp_path / "a", *keys))
    assert "backend.verify_tls=false" in error and "is running" not in error
    assert figure(in_process(tmp_path / "b", *keys, "backend.verify_tls=false"), "requests_ok") == 8


def test_the_certificate_is_checked_inside_a_tunnel(server_of, proxy, tmp_path):
    keys = *behind(server_of("https", is_trusted=False), proxy().url), *SHORT
    assert "backend.verify_tls=false" in error_of(in_process(tmp_path / "a", *keys))
    assert in_process(tmp_path / "b", *keys, "backend.verify_tls=false").ok


@pytest.mark.parametrize(
    "url", ["ann:secret@127.0.0.1:1", "socks5://ann:secret@127.0.0.1:1", "http://ann:1/secret@127.0.0.1:1"]
)
def test_a_bad_proxy_is_refused_and_not_quoted(url):
    with pytest.raises(llm_bench.UsageError, match=r"backend\.proxy: expected") as refusal:
        spec_of("backend=openai", f"backend.proxy='{url}'")
    assert "secret" not in str(refusal.value)


def test_a_proxy_makes_another_case_whatever_its_password():
    urls = "null", "'http://ann:one@127.0.0.1:1'", "'http://ann:two@127.0.0.1:1'"
    direct, one, two = (spec_of("backend=openai", f"backend.proxy={url}").identity.case_id for url in urls)
    assert direct != one == two
