"""What is sent for a file's sessions, tools and token ids, and what a run says of the rest."""

import json
import shutil

import pytest

from llm_bench.host.model import Model
from llm_bench.records import Reply
from llm_bench.workloads.base import Target
from llm_bench.workloads.file import File
from llm_bench.workloads.prompts import Prompter
from tests.helpers import DATA, found, in_process
from tests.stand_ins import Recording

FILES = DATA / "workloads"


def drawn(path, model=None, form="ids", **keys):
    findings = []
    workload = File(path=str(path), **keys).fit(Target(report=findings.append))
    tasks = list(workload.tasks(Prompter(Model(model), form), {}, 1))
    return tasks, " ".join(note.detail for note in (*findings, *workload.skipped_rows()))


def written(folder, *records):
    (folder / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder / "t.jsonl"


@pytest.mark.parametrize("speed, wait_s", [(1, 2), (4, 0.5)])
def test_a_sessions_turn_follows_the_reply_with_its_history(speed, wait_s):
    (a, b), _ = drawn(FILES / "aiperf_sessions.jsonl", speed=speed)
    later = a.then(Reply(0, token_ids=[7] * 8))
    assert (len(a.job.prompt), len(b.job.prompt), a.job.keep_output, b.then) == (100, 50, True, None)
    assert later.job.prompt[:108] == [*a.job.prompt, *[7] * 8]
    assert (later.due_s, later.job.input_len, later.job.planned_cached, later.then) == (wait_s, 128, 108, None)


@pytest.mark.parametrize("key, contents", [("text_input", ["a", "reply", "b"]), ("text", ["b"])])
def test_a_sessions_texts_have_a_history_only_where_aiperf_gives_them_one(tmp_path, key, contents):
    path = written(tmp_path, {"session_id": 1, key: "a"}, {"session_id": 1, key: "b"})
    (first,), _ = drawn(path, form="messages", think_s=3)
    later = first.then(Reply(0, text="reply"))
    assert ([message["content"] for message in later.job.prompt], later.due_s) == (contents, 3)


def test_a_turn_with_a_timestamp_is_due_that_long_after_the_one_before(tmp_path):
    path = written(tmp_path, {"turns": [{"text": "a", "timestamp": 1000}, {"text": "b", "timestamp": 6000}]})
    (first,), _ = drawn(path, form="messages")
    assert [first.then(Reply(0, sent=10, done=done, text="")).due_s for done in (12, 19)] == [3, 0]


def test_tools_and_their_results_are_sent_whole_as_messages():
    record = json.loads((FILES / "messages_tool_results.jsonl").read_text())
    (task,), notes = drawn(FILES / "messages_tool_results.jsonl", form="messages")
    assert (task.job.prompt, task.job.params, notes) == (record["messages"], {"tools": record["tools"]}, "")
    tasks, _ = drawn(FILES / "messages_tools.jsonl", form="messages")
    assert [task.job.params.get("tool_choice") for task in tasks] == ["required", None]


@pytest.mark.slow
def test_tools_and_calls_go_through_the_chat_template(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for tool in tools %}{{ tool.function.name }};{% endfor %}{% for m in messages %}{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments | length }} arguments{% endfor %}|{% endfor %}"
    )
    (task,), notes = drawn(FILES / "messages_tool_results.jsonl", folder, "text")
    assert task.job.prompt == "get_tide;When is high tide in Brest?|0 arguments|14:05|"
    assert (list(task.job.params), notes) == (["tools"], "")


@pytest.mark.slow
def test_fields_that_can_have_no_effect_are_findings(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}|{% endfor %}")
    _, notes = drawn(FILES / "messages_tools.jsonl", folder)
    assert "template ignores the tools" in notes


def test_a_system_prompt_leads_the_text_or_is_a_message(tmp_path):
    path = written(tmp_path, {"system_prompt": "Be brief.", "prompt": "Why?"})
    assert drawn(path, form="text")[0][0].job.prompt == "Be brief.\n\nWhy?"
    assert [message["role"] for message in drawn(path, form="messages")[0][0].job.prompt] == ["system", "user"]


def test_token_ids_are_sent_as_they_are_unless_the_model_or_the_backend_cannot_take_them(model, tmp_path):
    ids = Model(model).encode("ba da")
    path = written(tmp_path, {"input_ids": ids}, {"input_ids": [512]})
    (task,), notes = drawn(path, model)
    assert task.job.prompt == ids and "skipped 1 request that holds token ids beyond" in notes
    (task,), notes = drawn(path, model, "text")
    assert task.job.prompt == "ba da" and "sent as text" in notes


@pytest.mark.parametrize(
    "keys, words",
    [
        ((), ["first 5 of the file's 40 rows"]),
        (("scenario.batch_size=16",), ["ends with 8 rows"]),
        (("scenario=serve", "scenario.num_requests=7"), ["first 7 of the file's 40 rows"]),
        (("scenario.batch_size=8",), []),
    ],
)
def test_a_run_says_when_it_leaves_rows_out(tmp_path, keys, words):
    path = written(tmp_path, *[{"input_len": 4, "output_len": 1}] * 40)
    results = in_process(tmp_path / "out", "workload=file", f"workload.path={path}", *keys, backend=Recording(0))
    details = list(found(results, "rows_unused")["detail"])
    assert len(details) == len(words) and all(word in detail for word, detail in zip(words, details, strict=True))
