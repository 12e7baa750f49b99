"""What the pages say and do in a real browser. test_examples.py opens those of the scenarios that need vLLM."""

import hashlib
import itertools
import shlex

import pandas as pd
import pytest

import llm_bench
from llm_bench.experiment.sweep import compose
from llm_bench.store.manifest import Criteria, GateRecord, read_manifest
from tests.helpers import ROOT, edit_info, planted, wait_for
from tests.nights import nights
from tests.reporting.experiments import STEADY, capacity_sweep, lossy_sweep, rate_curve, swept
from tests.rounds import BASE, launches, stored_rounds
from tests.stepping import stepped

pytestmark = pytest.mark.slow
USUAL = [1, 1.01, 0.99, 1]
COMMITS = [hashlib.sha1(bytes([night])).hexdigest() for night in range(11)]
HOSTILE = "<b>x</b></script><img src=x onerror=document.title='hit'>%{x}"


def page_of(results):
    return llm_bench.report(results.output_dir).output_dir / "report.html"


def test_it_opens_with_the_answer_and_its_chart_and_a_users_text_stays_text(browser, tmp_path, template):
    folder = planted(tmp_path / "experiment", template, {5: [1, 1.01, 0.99], 6: [2, 2.02, 1.98]})
    for run in folder.glob("runs/6-*"):
        edit_info(run, lambda info: (info.update(label=HOSTILE[:39]), info["config"]["backend"].update(model=HOSTILE)))
    browser.open(page_of(llm_bench.read(folder)))
    assert browser.driver.title == "llm-bench: experiment" and not browser.texts("img")
    assert browser.text("#answer").startswith(f"{HOSTILE[:39]} is slower than 5, with output_throughput 50% lower")
    assert len(browser.texts("#lead .plot")) == 1 and {"settings", "timeline", "figures"} <= set(browser.folded)
    assert HOSTILE[:39] in browser.texts("#lead .annotation-text")[0] and HOSTILE in browser.text("#differing")
    assert browser.hover("#lead .point").startswith(f"{HOSTILE[:39]}x0.50 [0.")
    assert browser.text("#overview .worse").endswith("] worse") and not browser.texts("#overview .better")
    assert "output tokens of successful requests" in browser.find("#overview th a").get_attribute("title")
    assert "cores of" in browser.text("#reproduce") and "of memory" in browser.text("#reproduce")
    assert all((folder / name).exists() for name in browser.texts("#files a"))
    browser.find("#chart-distributions [data-case='1']").click()
    assert [trace["visible"] for trace in browser.traces("distributions")] == [True, False]
    assert all(trace["visible"] for chart in ("answer", "values") for trace in browser.traces(chart))
    assert not browser.find("#chart-distributions [data-case='0']").is_enabled()  # the chart would be empty
    assert "`" not in browser.text("body") and browser.layout_faults_at_all_widths() == []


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
    assert browser.text("#overview tbody tr:last-child th") == "max_num_batched_tokens=16384"
    assert browser.layout_faults() == []


def test_lost_requests_stand_above_everything_and_nothing_is_green(browser, tmp_path):
    browser.open(page_of(lossy_sweep(tmp_path)))
    assert "of 80 requests failed" in browser.text("#failures") and not browser.texts(".better")
    assert browser.find("#failures").location["y"] < browser.find("#answer").location["y"]
    assert browser.text("#lead figcaption") == "Requests that failed" and browser.layout_faults_at_all_widths() == []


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
    assert "ttft p99 was over its limit" in browser.text("#probe-list") and browser.layout_faults_at_all_widths() == []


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


@pytest.fixture(scope="module")
def curve_page(tmp_path_factory):
    return page_of(rate_curve(tmp_path_factory.mktemp("curve")))


def test_a_laptop_gets_whole_tables_and_a_phone_gets_lists_and_whole_tips(browser, curve_page):
    browser.open(curve_page, width=1366)
    assert browser.texts(".cards") == [] and browser.layout_faults_at_all_widths() == []
    assert "cards" in browser.find("#overview").get_attribute("class")
    ticks = [float(text.replace(",", "")) for text in browser.texts("#lead .ytick")]
    assert ticks == sorted(ticks) and ticks[-1] >= 2000
    for point in "first-child", "nth-child(3)", "last-child":
        browser.hover(f"#lead .point:{point}")
        box = browser.run("return document.querySelector('.hovertext').getBoundingClientRect()")
        assert box["left"] >= 0 and box["right"] <= 320


def test_controls_and_charts_agree_after_back(browser, curve_page, template):
    from selenium.webdriver.support.select import Select

    browser.open(curve_page)
    Select(browser.find("#chart-timeline select")).select_by_index(3)
    assert browser.texts("#chart-timeline figure:not([hidden]) figcaption")[0].endswith("rate=20")
    for may_keep_the_page in True, False:
        if not may_keep_the_page:  # the browser then loads it again, and restores only the controls
            browser.run("addEventListener('unload', () => {})")
        browser.driver.get((template / "report.html").as_uri())
        browser.driver.back()
        chosen = browser.run("return document.querySelector('#chart-timeline select').value")
        assert browser.texts("#chart-timeline figure:not([hidden]) figcaption") == [chosen]


def test_a_finger_zooms_only_while_that_is_turned_on(browser, curve_page):
    browser.open(curve_page, width=390)
    state = "const layout = document.querySelector('#lead .plot').layout; return [layout.dragmode, layout.xaxis.range]"
    before = browser.run(state)
    browser.find("#lead .zoom input").click()
    browser.run("Plotly.relayout(document.querySelector('#lead .plot'), {'xaxis.range': [1, 2]})")
    assert before[0] is False and browser.run(state) == ["zoom", [1, 2]]
    browser.find("#lead .zoom input").click()
    assert browser.run(state) == before


def test_printing_unfolds_every_section_and_folds_it_again(browser, curve_page):
    browser.driver.get(curve_page.as_uri())
    count = "return document.querySelectorAll('details:not([open])').length"
    browser.run(
        "addEventListener('beforeprint', () => window.printed = [document.querySelectorAll('details:not([open])')"
        ".length, document.querySelectorAll('#chart-timeline .main-svg').length > 0])"
    )
    folded = browser.run(count)
    browser.driver.print_page()
    assert browser.run("return window.printed") == [0, True] and browser.run(count) == folded > 5


def test_with_an_slo_the_chart_shows_the_latency_that_missed_it(browser, tmp_path):
    keys = *STEADY, "scenario.num_requests=100", "scenario.rate=5", "scenario.slo={ttft:1s,tpot:5ms}"
    browser.open(page_of(swept(tmp_path, [("workload.seed=1",), ("workload.seed=2",)], *keys)))
    assert browser.text("#answer").startswith("Of 2 cases, none meets the SLO (ttft 1 s, tpot 5 ms")
    assert browser.text("#lead figcaption") == "tpot p99" and "SLO 5 ms" in browser.text("#lead")
    assert browser.layout_faults_at_all_widths() == []


@pytest.mark.parametrize(
    "verdict, candidate",
    [
        ("pass", launches(1.03)),
        ("regression", launches(1.3)),
        ("inconclusive", launches(1.1, [0.9, 1.1, 0.95, 1.05])),
    ],
)
def test_a_gates_page_opens_with_its_verdict_and_the_figure_that_decided(browser, tmp_path, verdict, candidate):
    stored_rounds(tmp_path, {"max_num_batched_tokens=16384": BASE, "max_num_batched_tokens=8192": candidate})
    manifest = read_manifest(tmp_path)
    manifest.gate = GateRecord("side", Criteria(), tail=0.005, false_alarms=0.001)
    manifest.write(tmp_path)
    browser.open(page_of(llm_bench.read(tmp_path)), width=1366)
    assert (
        browser.text(".verdict") == f"Verdict: {verdict}" and f": {verdict}" in (tmp_path / "comparison.md").read_text()
    )
    figure = browser.text("#lead figcaption").split()[0]
    row = pd.read_csv(tmp_path / "comparison.csv").set_index("metric").loc[figure]
    (trace,) = browser.traces("answer")
    assert trace["x"] == pytest.approx([row["ratio"]]) and row["verdict"] == verdict
    assert figure in browser.text("#answer") or verdict == "inconclusive"
    assert "tolerance 5%" in browser.text("#lead") and browser.texts("#lead .annotation-text")[0].endswith(verdict)
    assert "] worse" not in browser.text("body") and "they are wider" in browser.text("#verdicts")
    assert browser.find("#verdicts a").get_attribute("href") == (tmp_path / "comparison.md").as_uri()
    assert browser.texts(".cards") == [] and browser.layout_faults_at_all_widths() == []


def with_full_commit(night, info):
    info["config"]["tags"]["commit"] = COMMITS[night]


def test_a_history_marks_its_step_by_date_and_commit_and_links_each_report(browser, tmp_path, template):
    nights(tmp_path, template, USUAL * 2 + [1.2, 1.212, 1.188], with_full_commit)
    llm_bench.report(tmp_path / "night-10")
    llm_bench.history(tmp_path)
    browser.open(tmp_path / "history.html")
    assert f"It became slower in night-8 (commit {COMMITS[8][:12]})" in browser.text("#answer")
    assert browser.text("#lead figcaption") in browser.text("#answer") and "+20.0%" in browser.text("#lead")
    assert f"1970-01-10{COMMITS[8][:9]}" in browser.texts("#lead .xtick")
    assert browser.hover("#lead .point").startswith(f"night-0 (commit {COMMITS[0][:12]})")
    assert browser.find("#experiments a").get_attribute("href") == (tmp_path / "night-10/report.html").as_uri()
    assert f"{COMMITS[7]}..{COMMITS[8]}" in browser.text(".command") and browser.layout_faults_at_all_widths() == []


@pytest.mark.parametrize(
    "last_nights, place, words",
    [
        (lambda night, info: None, "#answer", "No lasting step"),
        (lambda night, info: night == 8 and info.update(status="failed", error="no kernel"), "#failures", "no kernel"),
        (lambda night, info: info["hardware"].update(cpu="Another CPU"), "#answer", "The hardware changed in night-6"),
    ],
)
def test_a_history_without_a_step_says_what_it_has(browser, tmp_path, template, last_nights, place, words):
    def change(night, info):
        with_full_commit(night, info)
        return night > 5 and last_nights(night, info)

    llm_bench.history(nights(tmp_path, template, [*USUAL * 2, 1], change))
    browser.open(tmp_path / "history.html")
    assert words in browser.text(place) and browser.find(place).location["y"] <= browser.find("#answer").location["y"]
    assert not browser.texts(".command") and browser.layout_faults_at_all_widths() == []


def test_the_check_of_layouts_finds_what_overflows(browser, tmp_path):
    wide = '<div style="width: 500px">ratio</div>'
    page = f'<meta name="viewport" content="width=device-width">{wide}<div class="scroll" style="overflow: auto">{wide}'
    (tmp_path / "page.html").write_text(page)
    browser.open(tmp_path / "page.html")
    assert browser.layout_faults() == []
    assert browser.resize(390).layout_faults() == ["the page scrolls sideways", "a table is cut off: ratio"]
