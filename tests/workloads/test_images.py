"""Made-up images and a file's, as a server gets them."""

import base64
import io
from unittest import mock

import pytest
from PIL import Image

from llm_bench.errors import UsageError
from llm_bench.workloads import images
from tests.helpers import error_of, figure, file_of, found, in_process, spec_of


@pytest.fixture
def server(answering, vision_model):
    return answering(model=vision_model, answer=lambda body: "ba")


@pytest.fixture
def run(server, tmp_path):
    keys = (
        *server.overrides,
        "backend.endpoint=chat",
        "scenario=serve",
        "scenario.concurrency=1",
        "workload.ignore_eos=false",
    )
    return lambda *more: in_process(tmp_path / "out", *keys, *more)


def urls(body):
    parts = [
        part for message in body["messages"] if isinstance(message["content"], list) for part in message["content"]
    ]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def test_made_up_images_have_their_size_are_all_new_and_are_encoded_before_the_window(run, server):
    sent_before, made_up = [], images.made_up

    def watched(*args):
        sent_before.append(len(server.bodies))
        return made_up(*args)

    with mock.patch.object(images, "made_up", watched):
        assert run(
            "workload.images=2", "workload.image_size=640x480", "scenario.num_requests=40", "scenario.warmup=2"
        ).ok
    sent = [url for body in server.bodies for url in urls(body)]
    assert len(set(sent)) == 2 * 42 and {opened(url).size for url in sent} == {(640, 480)}
    assert set(sent_before) == {0, 2}  # before the warm-up, and after it


def test_a_conversation_keeps_its_image_in_its_history(run, server):
    run(
        "workload.images=1", "workload.image_size=8", "workload.turns=2", "scenario.num_requests=2", "scenario.warmup=0"
    )
    first, second = server.bodies
    assert urls(first) == urls(second) and len(urls(first)) == 1 and len(second["messages"]) == 3


def test_a_files_images_are_sent_as_they_are_and_in_their_place(run, server, tmp_path):
    Image.new("RGB", (3, 2)).save(tmp_path / "a.png")
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    text, image = {"type": "text", "text": "ba"}, {"type": "image_url", "image_url": {"url": url}}

    def chat(source):
        return {"messages": [{"role": "user", "content": [text, {"type": "image_url", "image_url": {"url": source}}]}]}

    llava = {"image": "a.png", "conversations": [{"from": "human", "value": "ba<image>"}]}
    records = chat("a.png"), chat(f"file://{tmp_path}/a.png"), chat(url), llava, {"text": "ba", "images": [url]}
    keys = "scenario.warmup=0", "workload.reuse_prompts=true"
    results = run(*file_of(tmp_path, *records, chat("http://127.0.0.1:9/a.png")), *keys)
    assert [body["messages"] for body in server.bodies] == [
        [{"role": "user", "content": parts}] for parts in (*[[text, image]] * 4, [image, text])
    ]
    assert found(results, "workload_file")["detail"].str.contains("never fetched").any()


@pytest.mark.parametrize(
    "source, words",
    [
        ("no.png", "no.png' does not exist"),
        ("rows.jsonl", "is not an image"),
        ("data:image/png;base64,!", "Base64"),
        ([[7]], "path"),
        (images.made_up(1, images.ImageSize(256, 256))[:2023], "is not an image"),
    ],
)
def test_a_bad_image_gets_its_line(run, server, tmp_path, source, words):
    error = error_of(run(*file_of(tmp_path, {"prompt": "a"}, {"prompt": "b", "image": source})))
    assert "rows.jsonl, line 2" in error and words in error and not server.bodies


def test_a_route_or_a_model_that_takes_none_says_so(answering, server, tmp_path):
    assert "backend.endpoint=chat" in error_of(in_process(tmp_path / "a", *server.overrides, "workload.images=1"))
    keys = *answering().overrides, "backend.endpoint=chat", "scenario=job"
    assert "takes only text" in error_of(in_process(tmp_path / "b", *keys, "workload.images=1"))
    Image.new("RGB", (3, 2)).save(tmp_path / "a.png")
    results = in_process(tmp_path / "c", *keys, *file_of(tmp_path, {"prompt": "a"}, {"prompt": "b", "image": "a.png"}))
    assert figure(results, "requests_ok") == 1 and "line 2" in found(results, "rows_skipped")["detail"].item()


@pytest.mark.parametrize("size", ["0", "big", "99999", "[1,2,3]"])
def test_a_bad_size(size):
    with pytest.raises(UsageError, match=r"workload\.image_size"):
        spec_of(f"workload.image_size={size}")
