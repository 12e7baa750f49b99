"""Configs: what composes, what is refused and how, and what makes a case."""

import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest

from llm_bench import UsageError, plugin
from llm_bench.backends.vllm import Vllm
from llm_bench.backends.vllm.compat import NEWEST, OLDEST, untested
from llm_bench.cli import execute
from llm_bench.config.choices import SCENARIO, Choice
from llm_bench.experiment.sweep import compose
from llm_bench.host import machine
from llm_bench.launch.spec import LaunchSpec
from llm_bench.scenarios.batch import Batch
from tests.helpers import DATA, ROOT, error_of, in_process


def launches(*overrides, name="default", folder=None):
    return compose(name, folder, overrides, multirun=True).launches


@pytest.mark.parametrize(
    "args, words",
    [
        ("backend.modle=x", "Did you mean backend.model?"),
        ("+scenario.slo.ttft=1", "unknown key scenario.slo"),
        ("scenario=serve scenario.slo.tftt=1", "Did you mean scenario.slo.ttft?"),
        ("outputdir=x", "Did you mean output_dir?"),
        ("backend=tgi", "openai"),
        ("backend.serving_mode=batch", "offline, online, server"),
        ("scenario.batch_size=0", "scenario.batch_size=0"),
        ("scenario.batch_size=[]", "scenario.batch_size"),
        ("scenario.iterations=many", "scenario.iterations='many'"),
        ("scenario=serve scenario.rate=inf", "finite"),
        ("+backend.engine_args.model=x", "Set backend.model"),
        ("backend.replicas=2", "serving_mode=server"),
        ("backend.step_ms=5", "device=simulated"),
        ("backend.python=/no/python", "/no/python"),
        ("scenario.batch_size=1,2", "Add -m"),
        ("-m backend.serving_mode=offline,wrong", "wrong"),
        ("backend=openai backend.base_url=localhost:80", "http://"),
        ("workload=file", "workload.path"),
        ("workload=file workload.path=/no/file", "/no/file"),
        ("workload.n=4", "temperature"),
        ("scenario=capacity", "scenario.slo"),
        ("meters.country=France", "FRA"),
        ("-m backend=openai backend.headers.pool=blue,green", "cannot be swept"),
        ("repeat=-1", "repeat"),
        ("--config-name nothing", "quickstart"),
        ("--config-dir /no/folder", "/no/folder"),
        ("reprot", "report"),
        ("backend.model=[", "backend.model"),
        ("report /no/folder", "no llm-bench experiment"),
    ],
)
def test_bad_input_is_one_message_and_exit_2(args, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert execute(args.split()) == 2
    message = capsys.readouterr().err
    assert words in message and message.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_config_error_imports_no_engine_and_no_pandas():
    code = "import sys; from llm_bench.cli import execute; execute(['backend.x=1']); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "hydra" in modules and not {"vllm", "torch", "transformers", "pandas"} & modules


def test_a_hidden_config_is_refused(tmp_path):
    (tmp_path / "quickstart.yaml").write_text("repeat: 1\n")
    with pytest.raises(UsageError, match="hidden by the packaged"):
        launches(name="quickstart", folder=tmp_path)


@pytest.mark.parametrize(
    "defaults", ["", "defaults: [default, _self_]\n", "defaults: [{backend: vllm}, {scenario: batch}]\n"]
)
def test_a_users_config_needs_only_what_it_changes(tmp_path, defaults):
    (tmp_path / "mine.yaml").write_text(
        defaults + "backend: {model: org/name, engine_args: {compilation_config: {mode: 0}}}\n"
    )
    (launch,) = launches("scenario.iterations=9", "backend.engine_args.quantization=fp8", name="mine", folder=tmp_path)
    assert launch.config["backend"]["engine_args"] == {"compilation_config": {"mode": 0}, "quantization": "fp8"}
    assert (launch.config["scenario"]["iterations"], launch.config["workload"]["input_len"]) == (9, 128)


@pytest.mark.parametrize(
    "text, words", [("backend: {modle: x}", "backend.modle"), ("backend: [", "mine.yaml"), ("repeat: ${nope}", "nope")]
)
def test_a_fault_in_a_users_file_is_named(tmp_path, text, words):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UsageError, match=words):
        launches(name="mine", folder=tmp_path)


def test_repeats_alternate_between_the_cases():
    order = [
        (launch.config["repeat"], launch.label)
        for launch in launches("backend.serving_mode=offline,online", "repeat=range(2)")
    ]
    assert order == [(0, "offline"), (0, "online"), (1, "offline"), (1, "online")]


def test_the_packaged_sweeps():
    assert [launch.label for launch in launches(name="quickstart")] == ["offline", "online", "server"] * 3
    assert [launch.label for launch in launches("backend.serving_mode=server", name="quickstart")] == ["server"] * 3
    assert [launch.label for launch in launches(name="modes")] == ["offline", "online", "server"] * 5
    assert [launch.label.removesuffix(" (simulated)") for launch in launches("repeat=0", name="overhead")] == [
        "offline",
        "offline inline",
        "online",
        "server",
    ]


def test_a_case_leaves_out_repeats_paths_and_ports(tmp_path, model):
    def case(*overrides):
        return launches(
            "backend=openai",
            "workload=file",
            f"workload.path={DATA}/workloads/prompts.jsonl",
            f"backend.tokenizer={model}",
            *overrides,
        )[0].case_id

    copy, other = shutil.copy(DATA / "workloads/prompts.jsonl", tmp_path), DATA / "workloads/mooncake.jsonl"
    moved = (
        f"workload.path={copy}",
        f"backend.tokenizer={shutil.copytree(model, tmp_path / 'm')}",
        f"backend.python={sys.executable}",
    )
    assert case() == case(*moved, "repeat=3", "backend.base_url=http://127.0.0.1:9", "output_dir=x")
    assert (
        len({case(), case(f"workload.path={other}"), case("scenario.batch_size=2"), case("backend.endpoint=chat")}) == 4
    )


def test_a_changed_default_gives_the_work_a_new_id_and_the_old_value_keeps_its_own(monkeypatch):
    released = LaunchSpec.of({}).case_id

    @dataclass
    class Later(Batch):
        iterations: int = 50

    monkeypatch.setitem(SCENARIO.choices, "batch", Choice("batch", Later))
    monkeypatch.setattr(sys.modules[__name__], "Later", Later, raising=False)
    assert LaunchSpec.of({}).config["scenario"]["iterations"] == 50
    assert LaunchSpec.of({}).case_id != released
    assert LaunchSpec.of({"scenario": {"iterations": 5}}).case_id == released


def test_any_model_name_gives_a_safe_folder():
    (launch,) = launches(f"backend.model=org/{'x' * 400}", "backend.name='../up one'")
    assert len(launch.run_id) < 100 and launch.run_id.replace("-", "").replace("_", "").isalnum()


def test_the_printed_config_has_no_secret(capsys):
    assert execute(["--cfg", "job", "backend.engine_args.hf_token=hf_abcdefgh"]) == 0
    assert "hf_token: <redacted>" in capsys.readouterr().out
    assert (
        execute(["--cfg", "job", "backend=openai", "backend.base_url='http://sk-in-url@127.0.0.1/?key=a%2Bcdefg'"]) == 0
    )
    assert "http://<redacted>@127.0.0.1/?key=<redacted>" in capsys.readouterr().out


def test_other_weights_are_the_same_case_with_another_fingerprint(model, tmp_path):
    found = []
    for name in "ab":
        (shutil.copytree(model, tmp_path / name) / "model.safetensors").write_text(name)
        found += launches(f"backend.model={tmp_path / name}")
    assert found[0].case_id == found[1].case_id and found[0].identity.weights != found[1].identity.weights


@pytest.mark.parametrize(
    "override, words",
    [
        ("backend.model=no-such/model", "HF_TOKEN"),
        ("backend.model=/no/folder", "does not exist"),
        ("workload.input_len=2040", "limit of 2048"),
    ],
)
def test_what_cannot_run_is_named_before_the_engine_loads(tmp_path, model, monkeypatch, override, words):
    monkeypatch.setattr(machine, "vllm_version", lambda: "0.32.0+cpu")
    assert words in error_of(in_process(tmp_path, f"backend.model={model}", "backend.no_weights=true", override))


def test_a_missing_vllm_is_named_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "vllm_version", lambda: None)
    assert "llm-bench[vllm]" in error_of(in_process(tmp_path))


def test_the_extra_keeps_any_newer_vllm_and_the_pins_have_the_newest_tested():
    assert f'"vllm>={OLDEST[0]}.{OLDEST[1]}"' in (ROOT / "pyproject.toml").read_text()
    assert f"\nvllm=={NEWEST[0]}.{NEWEST[1]}." in (ROOT / "constraints/gpu.txt").read_text()


@pytest.mark.parametrize(
    "version, severity",
    [
        ("0.31.9", "warning"),
        ("0.32.0+cpu", None),
        ("0.36.2", None),
        ("0.36.1rc1.dev5+g1234", "info"),
        ("0.37.0", "info"),
        ("1.33", "info"),
    ],
)
def test_only_an_older_vllm_than_the_tested_ones_is_a_warning(version, severity):
    assert getattr(untested(version), "severity", None) == severity


def test_the_plugin_is_inert_unless_the_device_is_chosen(monkeypatch):
    monkeypatch.setattr(machine, "vllm_version", lambda: "0.32.0+cpu")
    for device in ("auto", "simulated"):
        for name, value in Vllm(device=device).create().spec.environment().items():
            monkeypatch.setenv(name, value)
        assert bool(plugin.platform()) == (device == "simulated")
