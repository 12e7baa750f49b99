"""What a user of Hydra types either works as it does there, or is refused with what to type instead."""

import json
import os

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import llm_bench
from llm_bench import UsageError
from llm_bench.cli import execute
from llm_bench.config.choices import GROUPS
from llm_bench.config.options import defaults, flatten
from llm_bench.config.schema import Root
from llm_bench.config.times import without_units
from llm_bench.experiment import folder
from llm_bench.experiment.sweep import compose
from tests.helpers import QUIET, ROOT, cli, found, in_process, need_module, own
from tests.virtual import VirtualEngine

ONCE = *QUIET, "scenario.iterations=1", "scenario.warmup=0", "scenario.duration_s=0", "workload.output_len=4"


def launches(*overrides, multirun=False, name="default", folder=None):
    return compose(name, folder, overrides, multirun).launches


def printed(capsys, *words):
    assert execute([*map(str, words)]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "args, words",
    [
        ("--num-prompts 5", "scenario.num_requests=N"),
        ("--request-rate=5", "scenario=serve scenario.rate=N"),
        ("--model x", "backend.model=VALUE"),
        ("--base-url x", "backend=openai backend.base_url=VALUE"),
        ("--tensor-parallel-size 2", "backend.engine_args.tensor_parallel_size=VALUE"),
        ("gate mode=offline,online --input-len 2", "workload.input_len=VALUE"),
        ("--frobnicate", "Settings are KEY=VALUE"),
        ("model=x", "backend.model=VALUE"),
        ("+batch_size=2", "scenario.batch_size=VALUE"),
        ("scenario.input_len=2", "workload.input_len=VALUE"),
        ("backend.dtype=float16", "backend.engine_args.dtype=VALUE"),
        ("scenario.rate=5", "Add scenario=serve"),
        ("scenario=serve scenario.rate=inf", "scenario.concurrency=N"),
        ("scenario=serve scenario.rate=[1,inf]", "scenario.concurrency=N"),
        ("workload.path=x.csv", "Add workload=file"),
        ("backend.base_url=x", "Add backend=openai"),
        ("-m backend=vllm,transformers backend.base_url=x", "backend=vllm does not have it"),
        ("-m backend=vllm,transformers backend.modle=x", "Did you mean backend.model"),
        ("--config-name mine", "Use --config-dir . --config-name mine"),
        ("mine.yml", "use --config-dir . --config-name mine"),
        ("scenario=server", "Did you mean scenario=serve? For vLLM's mode, write backend.serving_mode=server."),
        ("workload=files", "Did you mean workload=file? The choices are: file, synthetic."),
        ("slo.ttft=500ms", "Write scenario=serve scenario.slo.ttft=500ms"),
        ("scenario.duration_s=5weeks", "scenario.duration_s=5weeks: the units of time are"),
        ("percentiles=[50,100]", "bad value percentiles"),
        ("gate engine_args.seed=1,2 repeat=3", "Write repeat='range(3)'"),
        ("backend.extra_body={top_k: 5}", "the shell has split"),
        ('backend=openai backend.extra_body={"ü":1}', "Put it in a config file"),
        ("hydra.job.chdir=true", "set output_dir"),
        ("hydra.sweep.subdir=x", "tags.NAME"),
        ("hydra.output_subdir=x", "run.json"),
        ("hydra.verbose=true", "engine.log"),
        ("hydra/job_logging=stdout", "engine.log"),
        ("hydra.job_logging.root.level=DEBUG", "engine.log"),
        ("+hydra.callbacks.mine._target_=x", "llm_bench.run"),
        ("hydra/sweeper=optuna", "llm-bench tune"),
        ("-m backend.threads=interval(1,2)", "llm-bench tune"),
        ("-m +hydra.job.env_set.A=${backend.threads} backend.threads=1,2", "the same for every launch"),
        ("hydra.job.env_copy=[NO_SUCH_VARIABLE]", "which is not set"),
        ("+hydra.launcher.gpus_per_node=1", "needs a launcher"),
        ("-m hydra.sweep.dir=${backend.threads} backend.threads=1,2", "one experiment"),
        ("""backend.engine_args.x='{"a":True}'""", "not valid JSON"),
        ("backend=transformers backend.max_num_seqs=4", "The keys here are: device"),
        ("--experimental-rerun x", "resumes"),
        ("--resolve", "needs --cfg"),
        ("--cfg job --package bakend", "Did you mean backend"),
        ("--run -m", "only one of"),
        ("-cd . -cp .", "hydra.searchpath"),
    ],
)
def test_a_refusal_says_what_to_type(args, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yml").touch()
    assert execute(args.split()) == 2
    assert words in capsys.readouterr().err and os.listdir() == ["mine.yml"]


@pytest.mark.parametrize(
    "overrides, multirun, expected",
    [
        ("hydra.run.dir=a hydra.sweep.dir=b", False, "a"),
        ("hydra.run.dir=a hydra.sweep.dir=b", True, "b"),
        ("hydra.run.dir=a", True, "a"),
        ("hydra.run.dir=a hydra.sweep.dir=b output_dir=c", True, "c"),
        ("hydra.run.dir=r/${backend.serving_mode}/${hydra.job.name}", False, "r/offline/llm-bench"),
        ("hydra.sweep.dir=${hydra.job.override_dirname} backend.threads=1,2", True, "backend.threads=1,2"),
        ("hydra.run.dir=/a output_dir=${hydra:runtime.output_dir}/b", False, "/a/b"),
        ("hydra/job_logging=disabled hydra.output_subdir=null hydra.job.chdir=false", False, None),
    ],
)
def test_hydras_folders_stand_in_for_output_dir(overrides, multirun, expected):
    assert {launch.output_dir for launch in launches(*overrides.split(), multirun=multirun)} == {expected}


def test_hydras_resolver_describes_each_job():
    tags = (
        "tags.num=${hydra:job.num}",
        "tags.of=${hydra:runtime.choices.scenario}",
        "tags.in=${hydra:runtime.output_dir}",
    )
    first, second = launches("scenario=serve", "backend.threads=1,2", "output_dir=x", *tags, multirun=True)
    assert second.config["tags"] == {"num": "1", "of": "serve", "in": os.path.abspath("x")}
    assert first.config["tags"]["num"] == "0"
    (launch,) = launches("hydra.run.dir=${hydra.job.override_dirname}", "backend.engine_args.hf_token=abcdefgh")
    assert launch.output_dir == "backend.engine_args.hf_token=<redacted>"


def test_the_flags_that_describe_a_config_show_no_secret(capsys):
    secrets = "backend.engine_args.hf_token=abcdefgh", "+hydra.job.env_set.MY_TOKEN=zyxwvuts"
    texts = [
        printed(capsys, *flags.split(), *secrets)
        for flags in ("--cfg all", "--cfg hydra", "--info all", "--hydra-help")
    ]
    assert {"hydra", "backend"} <= yaml.safe_load(texts[0]).keys() and list(yaml.safe_load(texts[1])) == ["hydra"]
    assert "Defaults Tree" in texts[2] and "hf_token: <redacted>" in texts[2] and "hydra/launcher: basic" in texts[3]
    assert "abcdefgh" not in str(texts) and "zyxwvuts" not in str(texts)
    assert "backend/transformers" in printed(capsys, "--info", "defaults", "backend=transformers")
    assert (
        printed(capsys, "-cp", ROOT / "examples", "-cn", "own_backend", "-c", "job", "-p", "backend.step_ms") == "5.0\n"
    )
    assert printed(capsys, "--cfg", "job", "--package", "limits").startswith("# @package limits\nstart_s")


@pytest.mark.parametrize(
    "line, word",
    [("backend=t", "backend=transformers"), ("gate --metric x scenario=serve scenario.ra", "scenario.rate=")],
)
def test_shell_completion(capsys, monkeypatch, line, word):
    assert "complete -o nospace" in printed(capsys, "-sc", "install=bash")
    monkeypatch.setenv("COMP_LINE", f"llm-bench {line}")
    assert printed(capsys, "-sc", "query=bash").split() == [word]


NAMES = st.text("abc$_-. :/", min_size=1).filter(lambda name: name.strip(" ") == name and name != "-")
TEXTS = st.text("a'\"\\ ,{}\n=ü")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(VALUES)
def test_any_pasted_json_arrives_as_it_was(value):
    pasted = {"outer": {"inner": value}}
    (launch,) = launches("backend=openai", f"backend.extra_body={json.dumps(pasted)}")
    assert launch.config["backend"]["extra_body"] == pasted


def test_json_in_quotes_is_read_where_a_mapping_belongs_and_merges_with_the_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("backend: {engine_args: {a: '{\"b\": [1]}', chat_template: '{}'}}")
    pasted = "backend.engine_args='{\"c\": true}'", "backend.engine_args.d='{\"e\": 1}','{\"e\": 2}'"
    _, launch = launches(*pasted, "workload.params.stop='[1]'", name="mine", folder=tmp_path, multirun=True)
    assert launch.config["backend"]["engine_args"] == {"a": {"b": [1]}, "chat_template": "{}", "c": True, "d": {"e": 2}}
    assert launch.config["workload"]["params"] == {"stop": "[1]"}


def test_each_choice_of_a_mixed_sweep_takes_its_own_keys(capsys):
    keys = "backend=vllm,transformers", "backend.serving_mode=offline,online", "backend.dtype=float32"
    mixed = compose("default", None, [*keys, "backend.engine_args.seed=1"], True, announce=True).launches
    assert [launch.label for launch in mixed] == ["offline", "online", "transformers"]
    assert mixed[2].run_id == launches("backend=transformers", "backend.dtype=float32")[0].run_id
    assert "backend=transformers does not have backend.engine_args, backend.serving_mode" in capsys.readouterr().err
    assert len(launches("scenario=batch,serve", "scenario.rate=1,2", multirun=True)) == 3
    assert {each.label for each in launches("backend=vllm,transformers", name="quickstart", multirun=True)} >= {
        "transformers"
    }


@pytest.mark.slow
def test_a_backend_or_a_mode_can_be_added_to_a_folder_and_compared(tmp_path):
    def add(*keys, step_s=0.1):
        for repeat in ("repeat=0", "repeat=1"):
            with folder.claim(tmp_path, launches(*ONCE, "backend.no_weights=true", *keys, repeat)):
                in_process(tmp_path, *ONCE, *keys, repeat, backend=VirtualEngine(ttft_s=step_s, tpot_s=step_s))

    add()
    add("backend=transformers", step_s=0.2)
    add("backend.serving_mode=online", step_s=0.05)
    table = llm_bench.compare(tmp_path, by="backend", metrics=["ttft"]).table
    assert table["case"].tolist() == ["transformers against offline", "transformers against online"]
    assert table["ratio"].tolist() == pytest.approx([2, 4]) and set(table["verdict"]) == {"regression"}
    assert llm_bench.compare(tmp_path, by="mode", metrics=["ttft"]).table["ratio"].tolist() == pytest.approx([0.5])
    for other in ("scenario.batch_size=3", "backend.model=other", "backend.engine_args.seed=1"):
        with pytest.raises(UsageError, match="holds another experiment"):
            add("backend.serving_mode=server", other)


@pytest.mark.parametrize("points", ["scenario.batch_size=[1,4]", "workload.input_len=[128,16]"])
def test_a_baseline_still_judges_its_points_when_the_candidate_has_more(tmp_path, points):
    for repeat in ("repeat=0", "repeat=1"):
        in_process(tmp_path / "a", *ONCE, repeat, backend=VirtualEngine(ttft_s=0.1)).write()
        in_process(tmp_path / "b", *ONCE, repeat, points, backend=VirtualEngine(ttft_s=0.2))
    old, new = llm_bench.compare(tmp_path / "a/baseline.json", tmp_path / "b", metrics=["ttft"]).table.itertuples()
    assert (old.verdict, old.ratio, new.verdict) == ("regression", pytest.approx(2), "inconclusive")
    assert "only one side" in new.reason


@pytest.mark.parametrize("limit, warnings", [(500, 1), (5, 0)])
def test_an_slo_that_looks_like_milliseconds_gets_a_warning(tmp_path, limit, warnings):
    keys = "scenario=serve", "scenario.num_requests=2", f"scenario.slo.ttft={limit}"
    details = found(in_process(tmp_path, *keys, backend=VirtualEngine()), "slo_in_seconds")["detail"].tolist()
    assert details == ["scenario.slo.ttft=500 is in seconds. For 500 ms, write 0.5."] * warnings


@pytest.mark.slow
@pytest.mark.parametrize("command", [["-m", "backend.size=1,9"], ["backend.size=9"], ["gate", "backend.size=1,9"]])
def test_a_failure_is_printed_once_and_hydras_variables_reach_the_engine(tmp_path, command):
    hydra = "hydra.run.dir=out", "+hydra.job.env_set.OF_HYDRA=1"
    done = cli(*command, *own("tests.stand_ins.Tunable"), *ONCE, *hydra, cwd=tmp_path)
    assert " ".join((done.stdout + done.stderr).split()).count("out of memory") == 1, done.stdout
    started = [record.settings for record in llm_bench.read(tmp_path / "out").records.values() if record.settings]
    assert started == [{"variable": "1"}] * (len(command) - 1)


@pytest.mark.slow
@pytest.mark.extended
def test_a_cluster_runs_a_mixed_sweep_in_batches(tmp_path):
    need_module("submitit")
    (tmp_path / "backend").mkdir()
    (tmp_path / "backend/mine.yaml").write_text("{_target_: steady_backend.SteadyBackend, name: mine}")
    (tmp_path / "mine.yaml").write_text("defaults: [default, _self_]\ntags: {job: '${hydra:job.num}'}")
    keys = "-m", "scenario=batch,job", "scenario.num_requests=2", "backend=mine", "output_dir=out", *QUIET
    cluster = "hydra/launcher=submitit_local", "hydra.sweeper.max_batch_size=1"
    done = cli(
        "-cd", ".", "-cn", "mine", *keys, *cluster, "workload.output_len=2", "scenario.duration_s=0", cwd=tmp_path
    )
    assert done.returncode == 0 and done.stderr.count("Sending 1 job ") == 2, done.stderr
    assert llm_bench.read(tmp_path / "out").runs["tags.job"].tolist() == ["0", "1"]


@pytest.mark.parametrize("file, name", [("cfg.YAML", "cfg.YAML"), ("cfg.YAML", "cfg"), ("cfg.yml", "cfg.yaml")])
def test_a_config_is_found_with_any_spelling_of_its_ending(file, name, tmp_path):
    text = "defaults: [default, override scenario: serve, _self_]\nscenario: {rate: 7}\n"
    (tmp_path / file).write_text(text)
    (tmp_path / "clean.yaml").write_text(text)
    own, clean = (compose(each, tmp_path, [], False) for each in (name, "clean"))
    assert own.name == "cfg" and own.launches[0].config == clean.launches[0].config


def test_a_variable_needs_no_plus():
    assert compose("default", None, ["hydra.job.env_set.X=1"], False).cases.variables == {"X": "1"}


def test_every_key_that_holds_a_time_takes_a_unit_and_keeps_its_id():
    def ids(*overrides):
        return compose("default", None, overrides, False).launches[0].variant_id

    simulated = "backend.device=simulated", "scenario=serve"
    with_units = "scenario.slo.ttft=9ms", "scenario.duration_s=2min", "backend.step_ms=0.5s", "meters.idle_s=1500us"
    plain = "scenario.slo.ttft=0.009", "scenario.duration_s=120", "backend.step_ms=500", "meters.idle_s=0.0015"
    assert ids(*simulated, *with_units) == ids(*simulated, *plain) != ids(*simulated)
    nodes = [{group.name: defaults(choice.options)} for group in GROUPS for choice in group.choices.values()]
    times = {key for node in (defaults(Root), *nodes) for key in flatten(node) if key.endswith(("_s", "_ms"))}
    assert len(times) > 12 and {without_units("1h", key) for key in times} == {3600, 3_600_000}
    theirs = {"backend": {"engine_args": {"wait_s": "5s"}}, "tags": {"age_s": "5s"}}
    assert without_units(theirs) == theirs


def test_a_repeat_that_looks_like_a_count_is_explained(capsys, tmp_path):
    assert (
        execute(
            [
                *map(str, own()),
                *QUIET,
                "scenario.duration_s=0",
                "workload.output_len=2",
                "repeat=3",
                f"output_dir={tmp_path}",
            ]
        )
        == 0
    )
    assert "For 3 launches, add -m and write repeat='range(3)'" in capsys.readouterr().err


def test_the_help_begins_with_the_commands(capsys):
    with pytest.raises(SystemExit):
        execute(["--help"])
    text = capsys.readouterr().out
    assert text.index("  bisect ") < text.index("--multirun")
