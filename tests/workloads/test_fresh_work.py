"""Every measured request is new to the engine, and the cases that are compared still get the same ones."""

import base64
import io
import itertools
import json
import re
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import llm_bench
from llm_bench.experiment.freshness import freshness_of
from llm_bench.host.model import Model
from llm_bench.launch.link import Link
from llm_bench.launch.supply import Supply
from llm_bench.records import Reply, ResetCache
from llm_bench.workloads import images
from llm_bench.workloads.file import File
from llm_bench.workloads.synthetic import Synthetic
from tests.helpers import QUIET, ROOT, figure, file_of, in_process, measured_requests, rows, spec_of
from tests.virtual import VirtualEngine

START = r"\d{8}\n"
TEXTS = [{"prompt": f"ba {word}", "output_len": 1} for word in ("da", "di", "da")]
CHAT = [{"role": "system", "content": "ba"}, {"role": "user", "content": "da"}]


def file(folder, *records, **keys):
    file_of(folder, *records)
    return File(path=str(folder / "rows.jsonl"), **keys)


def supply_of(workload, model=None, max_len=None, **traits):
    """By default, that of a running server with no reset and no salt."""
    engine = VirtualEngine()
    vars(engine).update({"local": False} | traits)
    supply = Supply(engine, workload, Model(model, max_len=max_len), Link(), 0, lambda *finding: None)
    supply.follow_backend()
    return supply


def jobs(supply, *key, count=None, shape=None):
    return [task.job for task in itertools.islice(supply.tasks(shape or {}, key, False, 0), count)]


def sampled(supply, count, taken=None, draw=0):
    return [task.job for task in itertools.islice(supply.sample({}, (), count, draw), taken or count)]


def test_each_key_and_launch_has_one_start_of_its_own_which_is_counted(tmp_path, model):
    first, second = (supply_of(file(tmp_path, *TEXTS, seed=1), model, prompt_form="text") for _ in "ab")
    passes = jobs(first, 1), jobs(first, 2), jobs(second, 1)
    for one in passes:
        assert [re.sub(f"^{START}", "+", job.prompt) for job in one] == ["+ba da", "+ba di", "+ba da"]
        assert one[0].prompt == one[2].prompt
        assert [job.input_len for job in one] == [len(Model(model).encode(job.prompt)) for job in one]
    assert len({one[0].prompt for one in passes}) == len({one[0].request_hash for one in passes}) == 3


@pytest.mark.parametrize(
    "record, form, pattern",
    [
        ({"messages": CHAT}, "ids", f"<s>system {START}ba</s><s>user da</s><s>assistant"),
        ({"prompt": "<s>user da</s><s>assistant"}, "ids", f"<s>user {START}da</s><s>assistant"),
        ({"prompt": "<s>[INST] da [/INST]"}, "text", rf"<s>\[INST\] {START}da \[/INST\]"),
        ({"input_ids": [0, 66]}, "ids", f"<s>{START}a"),
        ({"input_ids": [66]}, "text", f"{START}a"),
    ],
)
@pytest.mark.slow
def test_the_start_follows_the_bos_and_lies_inside_the_first_message(tmp_path, model, record, form, pattern):
    (job,) = jobs(supply_of(file(tmp_path, record), model, prompt_form=form))
    text = job.prompt if form == "text" else Model(model).tokenizer.decode(job.prompt, skip_special_tokens=False)
    assert re.fullmatch(pattern, text)


def test_a_later_turn_keeps_its_conversations_start(tmp_path):
    (task,) = supply_of(file(tmp_path, {"turns": ["ba", "da"]}), prompt_form="messages").tasks({}, (), False, 0)
    first, *later = task.then(Reply(0, text="di")).job.prompt
    assert [first] == task.job.prompt and re.fullmatch(f"{START}ba", first["content"])
    assert [message["content"] for message in later] == ["di", "da"]


def test_tools_are_new_too_since_a_template_may_write_them_first(tmp_path):
    record = {"messages": CHAT, "tools": [{"name": "f", "description": "g"}]}
    (job,) = jobs(supply_of(file(tmp_path, record), prompt_form="messages"))
    assert re.fullmatch(f"{START}g", job.params["tools"][0]["function"]["description"])


@pytest.mark.parametrize("takes_cache_salt", [False, True])
def test_an_image_has_the_same_pixels_in_new_bytes(tmp_path, takes_cache_salt):
    url = images.made_up(1, images.ImageSize(16, 16))
    workload = file(tmp_path, *[{"text": "ba", "images": [url]}] * 2)
    supply = supply_of(workload, prompt_form="messages", takes_cache_salt=takes_cache_salt)
    contents = [job.prompt[0]["content"] for key in (1, 2) for job in jobs(supply, key)]
    urls = [url, *(parts[-2]["image_url"]["url"] for parts in contents)]
    assert urls[1] == urls[2] and len(set(urls)) == 3
    files = [io.BytesIO(base64.b64decode(each.partition(",")[2], validate=True)) for each in urls]
    assert len({Image.open(each).tobytes() for each in files}) == 1
    assert takes_cache_salt or re.fullmatch(START, contents[0][0]["text"])


def test_a_salt_leaves_the_prompts_and_their_hashes_as_they_are(tmp_path):
    first, second = (supply_of(file(tmp_path, *TEXTS), prompt_form="text", takes_cache_salt=True) for _ in "ab")
    passes = jobs(first, 1), jobs(first, 2), jobs(second, 1)
    assert {tuple(job.prompt for job in one) for one in passes} == {("ba da", "ba di", "ba da")}
    assert len({one[0].request_hash for one in passes}) == 1
    salts = [{job.cache_salt for job in one} for one in passes]
    assert [len(each) for each in salts] == [1, 1, 1] and len(set.union(*salts) - {None}) == 3


@pytest.mark.parametrize(
    "traits, keys, exact",
    [
        ({"commands": {ResetCache}}, {}, [True, True]),
        ({"has_prefix_cache": False}, {}, [True, True]),
        ({"local": True}, {}, [True, False]),
        ({"local": True, "client_apart": True}, {}, [False, False]),
        ({"takes_cache_salt": True}, {"reuse_prompts": True}, [True, True]),
    ],
)
def test_which_passes_are_sent_exactly_as_the_file_has_them(tmp_path, traits, keys, exact):
    supply = supply_of(file(tmp_path, *TEXTS, **keys), prompt_form="text", **traits)
    assert [
        (job.prompt, job.cache_salt) == ("ba da", None) for key in (1, 2) for job in jobs(supply, key, count=1)
    ] == exact


@pytest.mark.parametrize("traits", [{}, {"local": True, "client_apart": True}])
def test_a_seed_fixes_the_lengths_of_made_up_prompts_and_not_their_tokens(traits):
    workload, shape = Synthetic(seed=7, input_spread=0.3), {"input_len": 20, "output_len": 1}
    first, second = (jobs(supply_of(workload, **traits), count=5, shape=shape) for _ in "ab")
    assert [job.input_len for job in first] == [job.input_len for job in second]
    assert len({tuple(job.prompt) for job in first + second}) == 10


@pytest.mark.parametrize("task, output_len", [("generate", 20), ("generate", 1), ("embed", 0)])
def test_a_start_skips_no_row_that_fits_without_it(tmp_path, model, task, output_len):
    text = " ".join(["ba"] * 30)
    max_len = len(Model(model).encode(text)) + output_len
    records = [{"prompt": prompt, "output_len": output_len or 1} for prompt in (text, f"{text} ba")]
    workload = file(tmp_path, *records, task=task)
    (job,) = jobs(supply_of(workload, model, max_len))
    assert re.match(START, Model(model).tokenizer.decode(job.prompt))
    assert max_len - 2 <= len(job.prompt) + job.output_len <= max_len
    assert workload.drawn.skipped == {f"max_len={max_len}": 1}


@pytest.mark.parametrize("count", [300, 1000])
def test_a_sample_has_the_files_mean_lengths_in_stretches_from_all_of_it(tmp_path, count):
    """The lengths drift, so that the file's first rows are a third as long as the mean."""
    random, drift = np.random.default_rng(0), np.linspace(10, 50, 4000)
    lengths = np.ceil(drift[:, None] * random.lognormal(0, 0.8, (4000, 2))).astype(int)
    (tmp_path / "t.csv").write_text("input_len,output_len\n" + "".join(f"{a},{b}\n" for a, b in lengths))
    workload = File(path=str(tmp_path / "t.csv"))
    sample = sampled(supply_of(workload), count)
    assert np.mean([(job.input_len, job.output_len) for job in sample], 0) == pytest.approx(lengths.mean(0), rel=0.04)
    lines = [job.source_line for job in sample]
    assert (
        len(set(lines)) == count and np.mean(np.diff(lines) == 1) > 0.95 and len({line // 1001 for line in lines}) == 4
    )
    assert lines == [job.source_line for job in sampled(supply_of(workload, prompt_form="text"), count)]
    assert lines != [job.source_line for job in sampled(supply_of(workload), count, draw=1)]


@pytest.mark.parametrize("takes_cache_salt", [False, True])
def test_a_sample_uses_every_row_and_then_begins_again_as_new_work(tmp_path, takes_cache_salt):
    workload = file(tmp_path, *({"turns": [f"row {row}", "more"]} for row in range(50)))
    traits = {"prompt_form": "messages", "commands": {ResetCache}, "takes_cache_salt": takes_cache_salt}
    sample = sampled(supply_of(workload, **traits), count=17, taken=150)
    assert {job.prompt[0]["content"] for job in sample[:50]} == {f"row {row}" for row in range(50)}
    assert len({(str(job.prompt), job.cache_salt) for job in sample}) == 150
    assert len({job.conversation for job in sample}) == 150


@pytest.mark.slow
def test_who_shares_a_seed_and_who_must_change_the_prompts():
    def of(*cases):
        found = freshness_of([spec_of(*case) for case in cases])
        return [each.seed - found[0].seed for each in found], {each.by_prompts for each in found}

    def server(address):
        return "backend=openai", f"backend.base_url=http://{address}"

    def command(flags):
        return "backend=command", f"backend.command='serve --port {{port}} {flags}'"

    assert of(server("127.0.0.1:1"), server("127.0.0.1:2"), server("localhost:1/v1")) == ([0, 0, 1], {True})
    assert of(server("127.0.0.1:1"), server("127.0.0.1:1")) == ([0, 1], {False})
    assert of(["backend=vllm"], command("-a"), command("-b"), command("-b")) == ([0, 0, 0, 1], {True})
    assert of(command("-a --cache-dir /c"), command("-b --cache-dir=/c")) == ([0, 1], {True})
    assert of(["backend=vllm"], ["backend=transformers"]) == ([0, 0], {False})


@pytest.mark.slow
def test_a_server_that_remembers_never_sees_a_prompt_twice(paced, tmp_path):
    """A prompt has 50 words, of 1 ms each."""
    server = paced("--cache", "--prompt-token-ms", 1, "--ttft-ms", 0, "--log-requests")
    texts = file_of(tmp_path, *({"prompt": f"{word} " * 49 + "ba", "output_len": 1} for word in ("da", "di")))
    keys = "scenario=serve", "scenario.concurrency=[1,2]", "scenario.warmup=0", "backend.prompt_form=text"
    for name in "ab":
        results = in_process(tmp_path / name, *server.overrides, *texts, *keys, "workload.seed=1")
        assert min(figure(results, "ttft", "p50", concurrency=count) for count in (1, 2)) >= 0.05
    assert len({body["prompt"] for body in server.log()["body"]}) == len(server.log())
    assert json.loads(next(tmp_path.glob("b/runs/*/run.json")).read_text())["fresh_by"] == ["unique_start"]


@pytest.mark.slow
@pytest.mark.parametrize("interleave", [False, True])
def test_two_servers_get_the_same_new_prompts_and_their_outputs_are_compared(answering, tmp_path, interleave):
    servers = answering(), answering()
    keys = "backend=openai", f"backend.base_url={servers[0].url},{servers[1].url}", "backend.prompt_form=text"
    keys += *file_of(tmp_path, *TEXTS[:2]), "scenario.warmup=0", "scenario.iterations=3", f"interleave={interleave}"
    results = llm_bench.run(
        "default", [*keys, *QUIET, "workload.ignore_eos=false"], output_dir=tmp_path / "out", quiet=True
    )
    first, second = ([body["prompt"] for body in server.bodies] for server in servers)
    assert first == second and len(set(first)) == 3
    assert rows(results.summary, "output_agreement")["value"].tolist() == [1]


@pytest.mark.slow
def test_cases_on_one_server_take_turns_with_a_file_of_texts(paced, tmp_path):
    server = paced("--log-requests", "--ttft-ms", 0)
    keys = *server.overrides, *file_of(tmp_path, *TEXTS[:2]), "backend.extra_body.side=1,2", "interleave=true", *QUIET
    results = llm_bench.run("default", keys, output_dir=tmp_path / "out", quiet=True)
    assert all(record.interleaving for record in results.records.values())
    assert len({str(body["prompt"]) for body in server.log()["body"]}) == len(server.log()) == 2 * 7


@pytest.mark.slow
def test_the_server_of_a_command_gets_new_prompts_after_a_restart(model, tmp_path):
    log = tmp_path / "log.jsonl"
    words = sys.executable, ROOT / "tests/paced_server.py", "--port {port} --log-requests --model", model, "--log", log
    keys = "backend=command", f"backend.command='{' '.join(map(str, words))}'", "workload.output_len=1"
    prompts = []
    for name in "ab":
        assert len(measured_requests(in_process(tmp_path / name, *keys, "scenario.iterations=1"))) == 1
        prompts += [str(json.loads(line)["body"]["prompt"]) for line in log.read_text().splitlines()]
    assert len(set(prompts)) == len(prompts) == 6


@pytest.mark.slow
@pytest.mark.parametrize("keys", [["interleave=true", "scenario.iterations=2"], ["scenario=job"]])
@pytest.mark.parametrize("is_shared", [True, False])
def test_two_addresses_of_one_cache_get_other_prompts(paced, tmp_path, keys, is_shared):
    """A prompt has 30 words, of 1 ms each. 127.1 is another spelling of 127.0.0.1."""
    flags = "--cache", "--prompt-token-ms", 1, "--ttft-ms", 0
    first = paced(*flags)
    second = first.url.replace("127.0.0.1", "127.1") if is_shared else paced(*flags).url
    texts = file_of(tmp_path, *({"prompt": f"{word} " * 29 + "ba", "output_len": 1} for word in ("da", "di")))
    keys = *keys, "backend=openai", f"backend.base_url={first.url},{second}", "backend.prompt_form=text", *texts, *QUIET
    results = llm_bench.run("default", keys, output_dir=tmp_path / "out", quiet=True)
    requests = pd.concat([measured_requests(results, run) for run in (0, 1)])
    assert (requests["first_s"] - requests["due_s"]).min() >= 0.03
    assert requests["request_hash"].nunique() == len(requests) / (1 if is_shared else 2)
