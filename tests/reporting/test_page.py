"""What the pages say and do in a real browser. test_examples.py opens those of the scenarios that need vLLM."""

import itertools
import shlex

import pytest

import llm_bench
from llm_bench.experiment.sweep import compose
from tests.helpers import ROOT, edit_info, planted, wait_for
from tests.nights import nights
from tests.reporting.experiments import capacity_sweep, lossy_sweep, rate_curve
from tests.stepping import stepped

pytestmark = pytest.mark.slow
HOSTILE = "<b>x</b></script><img src=x onerror=document.title='hit'>%{x}"


def page_of(results):
    return llm_bench.report(results.output_dir).output_dir / "report.html"


def test_it_opens_with_the_answer_and_its_chart_and_a_users_text_stays_text(browser, tmp_path, template):
    folder = planted(tmp_path / "experiment", template, {5: [1, 1.01, 0.99], 6: [2, 2.02, 1.98]})
    for run in folder.glob("runs/6-*"):
        edit_info(run, lambda info: (info.update(label=HOSTILE[:45]), info["config"]["backend"].update(model=HOSTILE)))
    browser.open(page_of(llm_bench.read(folder)))
    assert browser.driver.title == "llm-bench: experiment" and not browser.texts("img")
    assert browser.text("#answer").startswith(f"{HOSTILE[:45]} is slower than 5, with output_throughput 50% lower")
    assert len(browser.texts("#lead .plot")) == 1 and {"settings", "timeline", "figures"} <= set(browser.folded)
    assert HOSTILE[:45] in browser.texts("#lead .annotation-text")[0] and HOSTILE in browser.text("#differing")
    assert browser.hover("#lead .point").startswith(f"{HOSTILE[:45]}x0.50 [0.")
    assert browser.text("#overview .worse").endswith("] worse") and not browser.texts("#overview .better")
    assert "output tokens of successful requests" in browser.find("#overview th a").get_attribute("title")
    assert "cores of" in browser.text("#reproduce") and "of memory" in browser.text("#reproduce")
    assert all((folder / name).exists() for name in browser.texts("#files a"))
    browser.find("#chart-distributions [data-case='0']").click()
    assert [trace["visible"] for trace in browser.traces("distributions")] == [False, True]


def test_it_shows_where_the_time_went_and_the_engines_state(browser, tmp_path):
    """With 2 seats, the last of three requests waits 90 ms."""
    batch = "scenario.batch_size=3", "scenario.iterations=1", "workload.input_len=20", "workload.output_len=5"
    browser.open(page_of(stepped(tmp_path, {0: {}, 1: {"seats": 2}}, *batch, "scenario.warmup=0", repeats=2)))
    bars = {trace["name"]: trace["x"] for trace in browser.traces("time")}
    assert bars["queue"] == pytest.approx([0, 30], abs=0.1) and bars["decoding"] == pytest.approx([40, 40], abs=0.1)
    assert [max(trace["y"]) for trace in browser.traces("engine")] == [3, 2]
    assert browser.texts("#chart-engine figcaption") == ["batch size", "queue", "KV cache use"]


def test_a_narrow_table_does_not_break_a_cases_name_inside_its_number(browser, tmp_path, template):
    folder = planted(tmp_path, template, {5: [1, 1.01], 6: [2, 2.02]})
    for run in folder.glob("runs/6-*"):
        edit_info(run, lambda info: info.update(label="max_num_batched_tokens=16384"))
    browser.open(page_of(llm_bench.read(folder)), width=720)
    lines = "const range = new Range(); range.selectNodeContents(arguments[0]); return range.getClientRects().length"
    name = browser.find("#overview tbody tr:last-child th")
    assert name.text == "max_num_batched_tokens=16384" and browser.run(lines, name) == 1


def test_lost_requests_stand_above_everything_and_nothing_is_green(browser, tmp_path):
    browser.open(page_of(lossy_sweep(tmp_path)))
    assert "of 80 requests failed" in browser.text("#failures") and not browser.texts(".better")
    assert browser.find("#failures").location["y"] < browser.find("#answer").location["y"]
    assert browser.text("#lead figcaption") == "Requests that failed"


def test_a_curve_has_tails_against_the_offered_rate_and_the_timeline_zooms(browser, tmp_path):
    from selenium.webdriver import ActionChains

    browser.open(page_of(rate_curve(tmp_path)))
    (trace,) = browser.traces("answer")
    assert trace["x"] == [2, 5, 8, 20] and trace["y"] == pytest.approx([40, 40, 40, 40 + 50 * 99 * 0.99], abs=0.1)
    assert "SLO 300 ms" in browser.text("#lead") and "rate=2 ttft p99 40 ms" in browser.hover("#lead .point")
    plot = browser.find("#chart-timeline .plot")
    browser.run("arguments[0].scrollIntoView({block: 'center'})", plot)
    ActionChains(browser.driver).move_to_element(plot).click_and_hold().move_by_offset(50, 30).move_by_offset(
        50, 30
    ).release().perform()
    span_s = "const [from, to] = arguments[0].layout.xaxis.range; return to - from"
    wait_for(lambda: browser.run(span_s, plot) < 10, 10)
    assert [text.split()[-1] for text in browser.texts("#chart-timeline option")] == [
        "rate=2",
        "rate=5",
        "rate=8",
        "rate=20",
    ]


def test_probes_are_in_order_of_rate_and_a_stopped_one_is_on_no_curve(browser, tmp_path):
    browser.open(page_of(capacity_sweep(tmp_path)))
    assert [text.split()[0] for text in browser.texts("#lead .annotation-text")] == ["seed=4", "seed=2", "seed=1"]
    met, _, stopped = browser.traces("probes")[:3]
    assert met["x"] == sorted(met["x"]) and max(met["x"]) < 10.5 < max(stopped["x"]) and max(met["y"]) <= 300
    assert stopped["mode"] == "markers" and set(stopped["marker"]["symbol"]) == {"x"}
    assert "ttft p99 was over its limit" in browser.text("#probe-list")


def test_24_cases_are_readable_on_a_phone_in_the_dark(browser, tmp_path, template):
    planted(tmp_path, template, {case: [1 + case / 100, 1.01 + case / 100] for case in range(10, 34)})
    browser.open(page_of(llm_bench.read(tmp_path)), width=390, dark=True)
    assert browser.run("return document.documentElement.scrollWidth") == 390
    assert len(browser.texts("#overview tbody tr")) == len(browser.texts("#chart-timeline option")) == 24
    boxes = browser.run(
        "return [...document.querySelectorAll('#lead .annotation-text')].map(each => each.getBoundingClientRect())"
    )
    assert len(boxes) == 23 and all(box["height"] >= 12 and box["right"] <= 390 for box in boxes)
    assert all(above["bottom"] <= below["top"] for above, below in itertools.pairwise(boxes))
    assert browser.find("body").value_of_css_property("background-color") == "rgba(20, 24, 30, 1)"
    assert browser.find(".xtick text").value_of_css_property("fill") == "rgb(230, 233, 238)"


def test_the_command_on_the_page_gives_the_same_case(browser, template):
    browser.open(template / "report.html")
    program, _, folder, _, name, *overrides = shlex.split(browser.text(".command"))
    (launch,) = compose(name, folder, overrides, multirun=True).launches
    assert (program, folder) == ("llm-bench", str(ROOT / "examples"))
    assert launch.run_id == llm_bench.read(template).runs["run_id"].item()


def test_a_history_marks_its_step(browser, tmp_path, template):
    llm_bench.history(nights(tmp_path, template, [1, 1.01, 0.99, 1] * 2 + [1.2, 1.212, 1.188]))
    browser.open(tmp_path / "history.html", width=390)
    assert "It became slower in night-8 (commit c8)" in browser.text("#answer") and "+20.0%" in browser.text("#lead")
    assert "night-0 (commit c0)" in browser.hover("#lead .point")
    assert browser.run("return document.documentElement.scrollWidth") == 390
