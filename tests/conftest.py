import os

import pytest
from hypothesis import settings

import llm_bench
from tests import tiny_model
from tests.helpers import QUIET, ROOT, Paced
from tests.scripted_server import Scripted

os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "RAY_USAGE_STATS_ENABLED": "0", "SE_OFFLINE": "true"}
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "examples")])
os.environ.pop("OPENAI_API_KEY", None)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model.build(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def paced(tmp_path_factory, model):
    servers = []

    def start(*flags):
        servers.append(Paced(tmp_path_factory.mktemp("paced") / "log.jsonl", "--model", model, *flags))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def scripted():
    server = Scripted()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """One small stored run."""
    folder = tmp_path_factory.mktemp("template")
    overrides = [*QUIET, "scenario.batch_size=2", "scenario.iterations=2", "workload.output_len=4"]
    assert llm_bench.run("own_backend", overrides, config_dir=ROOT / "examples", output_dir=folder, quiet=True).ok
    return folder
