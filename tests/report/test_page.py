"""The page in headless Chromium, used through its mouse and keyboard and judged by its text and pixels."""

import io
import re
import shutil
import time

import numpy as np
import pytest

from graphtrack.liveness import Liveness
from graphtrack.liveness.records import Hazard, Recording, Storage
from graphtrack.liveness.text import format_nbytes
from graphtrack.liveness.usage import peak
from graphtrack.report.html import write_page

pytest.importorskip("bokeh")
webdriver = pytest.importorskip("selenium.webdriver")

from PIL import Image  # noqa: E402  Bokeh brings it
from selenium.webdriver.common.keys import Keys  # noqa: E402
from selenium.webdriver.support.ui import Select, WebDriverWait  # noqa: E402

PINNED, OUTPUT, EXTERNAL, THIN_BLOB = (0xFF, 0x9F, 0x1C), (0xA9, 0xD1, 0x8A), (0xC3, 0xC9, 0xD1), (0x7D, 0x55, 0xA3)
DESKTOP, HALF_SCREEN, PHONE = (1400, 1300), (960, 700), (390, 800)


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    # No name resolves, so the page is tested offline wherever the test runs.
    for flag in "--headless", "--no-sandbox", "--window-size=1400,1400", "--host-resolver-rules=MAP * ~NOTFOUND":
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.set_page_load_timeout(60)
        yield browser


class Page:
    def __init__(self, browser, path):
        self.browser, self.path, self.script = browser, path, browser.execute_script
        self.loaded = self.size = None

    def open(self, run, size=DESKTOP, **options):
        """Loading takes most of a test's time, so a page that is already there is only put back as it began."""
        if size != self.size:
            metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
            self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
            self.size = size
        if self.loaded == (wanted := repr((run.recording, options))):
            self.script("""history.replaceState(null, "", "#"); dispatchEvent(new Event("hashchange"));
                chart.fit(); details.lower(); scrollTo(0, 0); document.activeElement.blur()""")
            self.settle()
            return
        write_page(run, self.path, **options)
        self.browser.get(self.path.as_uri())
        self.wait_until_ready()
        self.loaded = wanted

    def wait_until_ready(self):
        self.until(lambda: self.script("return document.body.dataset.ready"))

    def settle(self):
        self.browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def search(self, text):
        """Paste it, and return the ids that are then listed."""
        paste = "const box = document.getElementById('search'); box.value = arguments[0];"
        self.script(paste + "box.dispatchEvent(new Event('input'))", text)
        return self.listed()

    def text(self, selector):
        return " ".join(self.script("return document.querySelector(arguments[0]).innerText", selector).split())

    def can_see(self, selector):
        """Whether its top and its middle are in the window, with nothing over them."""
        return self.script(
            """const node = document.querySelector(arguments[0]), box = node.getBoundingClientRect();
            const area = node.closest("#plots") ?? node, x = box.left + 20;
            return [box.top + 3, box.top + box.height / 2].every((y) => area.contains(document.elementFromPoint(x, y)))
            """,
            selector,
        )

    def limits(self, plot, axis):
        find = "const range = Bokeh.documents[0].get_model_by_name(arguments[0])[arguments[1]];"
        return self.script(find + "return [range.start, range.end]", plot, f"{axis}_range")

    def click(self, selector):
        """Scroll to it first as a user would, clear of the panel that covers the foot of a phone."""
        self.script("document.querySelector(arguments[0]).scrollIntoView({block: 'nearest'})", selector)
        self.find(selector).click()

    def choose(self, menu, text):
        Select(self.find(menu)).select_by_visible_text(text)

    def until(self, condition):
        return WebDriverWait(self.browser, 20, 0.05).until(lambda _: condition())

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def listed(self):
        return self.browser.execute_script("return [...rows.children].map((row) => Number(row.cells[0].textContent))")

    def pixels(self, colour):
        """Where the chart shows a colour, as rows of (x, y) from its centre."""
        image = np.array(Image.open(io.BytesIO(self.find("#chart").screenshot_as_png)).convert("RGB"))
        return np.argwhere((image == colour).all(axis=2))[:, ::-1] - [image.shape[1] // 2, image.shape[0] // 2]

    def point_at(self, x, y):
        return webdriver.ActionChains(self.browser, 50).move_to_element_with_offset(self.find("#chart"), x, y)


@pytest.fixture(scope="module")
def tab(browser, tmp_path_factory):
    return Page(browser, tmp_path_factory.mktemp("page") / "page.html")


@pytest.fixture
def page(browser, tab):
    yield tab
    assert browser.get_log("browser") == []  # an error, or a request that the page's policy blocked


def test_the_hazard_then_the_line_and_variable_that_pin_64_mib_show_without_a_click(page, run):
    page.open(run)
    assert "replay of decode would read a freed storage" in page.find("#hazards").text
    pin = " ".join(page.find("#pins").text.split())
    assert "64.0 MiB is kept alive only by model.tail, a 0-sized view" in pin
    assert "view made at model.py:42 self.tail = scores[:0]" in pin
    tops = [page.find(section).rect["y"] for section in ("#hazards", "#pins", "#chart")]
    assert tops == sorted(tops)
    assert tops[-1] < 600
    assert len(page.pixels(PINNED)) > 20_000
    assert page.browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_hovering_names_a_storage_and_clicking_shows_its_lines_views_ops_and_holders(page, run):
    page.open(run)
    page.point_at(*np.median(page.pixels(PINNED), axis=0)).perform()
    assert "held by model.tail" in page.until(lambda: page.find("#tooltip").text)
    webdriver.ActionChains(page.browser).click().perform()
    page.until(lambda: "Storage 3: 64.0 MiB" in page.find("#details").text)
    for text in "scores = x @ self.weight", "float32[0, 4096], strides [4096, 1]", "aten.relu.default reads it":
        assert text in page.find("#details").text
    boxes = page.browser.find_elements("css selector", "#details svg g")
    assert [box.text.splitlines()[0] for box in boxes] == ["model.tail", "float32[0, 4096]", "64.0 MiB"]


def test_dragging_zooms_in_and_a_double_click_zooms_out(page, run):
    page.open(run)
    before = page.pixels(OUTPUT)
    (left, top), (right, bottom) = before.min(axis=0), before.max(axis=0)
    page.point_at(left + 2, top + 2).click_and_hold().move_by_offset(10, 5).perform()
    page.point_at(right - 2, bottom - 2).release().perform()
    page.until(lambda: len(page.pixels(OUTPUT)) > 10 * len(before))
    # Bokeh times the two clicks itself, and on a busy machine the driver's are too far apart.
    area, click = page.find("#chart").rect, {"button": "left", "clickCount": 1, "timestamp": time.time()}
    middle = {"x": area["x"] + area["width"] / 2, "y": area["y"] + area["height"] / 2 + 60}
    for kind in ["mousePressed", "mouseReleased"] * 2:
        page.browser.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": kind, **middle, **click})
    page.until(lambda: 0 < len(page.pixels(OUTPUT)) <= len(before))


def test_search_finds_variables_lines_ops_and_ids_and_dims_the_rest(page, run):
    page.open(run)
    for query, ids in ("TAIL", [3]), ("model.py:43", [3, 4]), ("model.py:4", []), ("add_kernel", [5, 4, 6]), ("2", [2]):
        assert page.search(query) == ids
    assert "Storage 2" in page.find("#details").text
    page.until(lambda: len(page.pixels(PINNED)) == 0)


def test_search_leads_to_a_storage_on_another_device(page, run):
    page.open(run)
    page.find("#search").send_keys("window")
    page.until(lambda: "outside the filters" in page.find("#count").text)
    page.find("#search").send_keys(Keys.ENTER)
    assert page.listed() == [7, 8]
    assert "Storage 7" in page.find("#details").text


def test_filters_narrow_to_a_pool_a_kind_the_end_a_device_and_a_capture(page, run):
    page.open(run)
    assert page.listed() == [5, 3, 4, 2, 6, 1]
    page.find("#pools tr[data-pool]").click()
    assert page.listed() == [3, 4, 6]
    page.find("#legend input[value=output]").click()
    assert page.listed() == [3, 4]
    Select(page.find("#when")).select_by_value("end")
    assert page.listed() == [3]
    Select(page.find("#when")).select_by_value("")
    Select(page.find("#device")).select_by_visible_text("cpu")
    assert page.listed() == [7, 8, 9]
    Select(page.find("#capture")).select_by_visible_text("warm-up of decode")
    assert page.listed() == [8, 9]
    page.find("#pins button").click()  # a storage that the filters hide, though not by its kind
    assert page.listed() == [5, 3, 4, 2, 1]


def test_choosing_a_capture_goes_to_its_device(page, run):
    page.open(run)
    Select(page.find("#capture")).select_by_visible_text("warm-up of decode")
    assert page.listed() == [8, 9]


@pytest.mark.parametrize(
    ("queries", "ids"),
    [
        (["serve.py:88", "/srv/app/serve.py:88", "serve.py:88  del bias", "del bias"], [5]),  # freed it
        (["model.py:41"], [3, 2, 1]),  # wrote one, and read two
        (["(1024, 4096)", "[1024,4096]", "torch.Size([1024, 4096])", "1024x4096", "torch.float32[1024, 4096]"], [2]),
        (["(262144,)", "`freed`", "1 MiB", "0x7e0020000010"], [5]),
        (["(4096, 1024)", "int64[1024, 4096]", "((", "\\", ".*"], []),
        (["self.tail", "`model.tail`", "mod…ail"], [3]),
    ],
)
def test_search_takes_any_line_of_a_storage_and_any_spelling_of_a_shape_or_a_name(page, run, queries, ids):
    page.open(run)
    assert {query: page.search(query) for query in queries} == dict.fromkeys(queries, ids)


def test_a_search_with_no_match_selects_nothing_and_says_so_at_the_box(page, run):
    page.open(run, HALF_SCREEN)
    page.find("#search").send_keys("tails")
    assert page.text("#count") == "No storage matches “tails”."
    assert page.can_see("#count")
    assert page.text("#details") == "No storage Nothing matches the search."
    page.find("#search").send_keys(Keys.BACKSPACE)
    assert "Storage 3" in page.text("#details")


@pytest.mark.parametrize(
    ("query", "control", "name"),
    [
        ("model.weight", "#legend input[value=external]", "external unticked"),
        ("model.weight", "#pool option[value='7']", "pool 7"),
        ("storage 4", "#when option[value=end]", "alive at the end"),
        ("model.weight", "#device option[value=cpu]", "device cpu"),
        ("model.weight", "#capture option[value='1']", "device cpu, warm-up of decode"),
    ],
)
def test_each_filter_that_hides_a_match_is_named_and_can_be_lifted(page, run, query, control, name):
    page.open(run)
    (match,) = page.search(query)
    page.find(control).click()
    assert page.listed() == []
    assert f"1 more found outside the filters ({name})" in page.text("#count")
    assert "Storage" not in page.text("#details")
    page.find("#count button").click()
    assert page.listed() == [match]
    assert f"Storage {match}:" in page.text("#details")
    assert not page.find(control).is_selected() or "unticked" in name


def test_the_peaks_filter_says_what_it_leaves_out(page, run):
    page.open(run)
    page.choose("#device", "cpu")
    page.choose("#when", "at the peak")
    assert page.search("blob") == []
    assert "1 more found outside the filters (alive at the peak)" in page.text("#count")


def test_showing_a_storage_that_the_search_left_out_clears_the_search(page, run):
    page.open(run)
    assert page.search("model.weight") == [2]
    page.find("#pins button").click()
    assert page.find("#search").get_attribute("value") == ""
    assert page.text("#rows .selected td") == "3"


def test_after_back_the_controls_and_the_view_are_both_as_they_were_left(page, run):
    page.open(run)
    page.choose("#pool", "pool 7")
    page.choose("#when", "at the end")
    page.find("#legend input[value=pinned]").click()
    page.search("model.py:44")
    assert page.listed() == [6]
    for keeps_page in True, False:
        if not keeps_page:
            page.script("addEventListener('unload', () => {})")  # the browser has to load it again
        page.browser.get("about:blank")
        page.browser.back()
        page.wait_until_ready()
        shown = page.script("return [...document.querySelectorAll('select, #search')].map((node) => node.value)")
        assert shown == ["model.py:44", "cuda:0", "", "7", "end"]
        assert not page.find("#legend input[value=pinned]").is_selected()
        assert page.listed() == [6]


def test_an_address_with_choices_that_the_dump_lacks_shows_everything(page, run):
    page.open(run)
    page.choose("#pool", "pool 7")
    page.script("location.hash = 'pool=9&device=mps&capture=x&when=never&hide=a&sort=constructor&storage=77&way=b'")
    page.until(lambda: page.listed() == [5, 3, 4, 2, 6, 1])
    assert Select(page.find("#pool")).first_selected_option.text == "all"


def test_unticking_a_kind_keeps_the_zoom_and_rescales_the_curve(page, run):
    page.open(run)
    page.search("storage 6")
    page.find("#details [data-zoom]").click()
    page.settle()
    steps, box, (_, top) = page.limits("storages", "x"), page.pixels(OUTPUT), page.limits("curve", "y")
    assert steps[0] > 0
    assert "peaks at 125.0 MiB" in page.text("#peak")
    page.find("#legend input[value=external]").click()
    page.settle()
    assert page.limits("storages", "x") == steps
    assert len(page.pixels(OUTPUT)) == pytest.approx(len(box), rel=0.05)
    assert "peaks at 109.0 MiB" in page.text("#peak")
    assert page.limits("curve", "y")[1] == pytest.approx(top * 109 / 125)


def test_a_pools_view_states_its_waste_and_no_other_storage(page, run):
    page.open(run)
    assert "Storage 5" in page.text("#details")
    page.find("#pools tr[data-pool]").click()
    waste = "reserves 128.0 MiB and needed 104.0 MiB at most: 24.0 MiB was not needed"
    assert waste in page.text("#details")
    assert "24.0 MiB was never used" in page.text("#details")
    assert re.findall(r"(?i)storage (\d+)", page.text("#details")) == ["3", "4", "6"]
    page.find("#details [data-storage='4']").click()
    assert "Storage 4" in page.text("#details")
    assert waste in page.text("#count")


def test_a_graphs_view_has_its_replays_and_its_hazard(page, run):
    page.open(run)
    page.choose("#capture", "decode")
    assert "4 ops, 12 replays" in page.text("#details")
    assert "would read a freed storage" in page.text("#details")


def test_a_heading_sorts_the_table_both_ways_and_then_lets_go(page, run):
    page.open(run)
    for column, orders in [
        ("size", [[3, 4, 2, 6, 1, 5], [5, 1, 6, 2, 4, 3], [5, 3, 4, 2, 6, 1]]),
        ("id", [[1, 2, 3, 4, 5, 6]]),
        ("name", [[3, 2, 6, 5, 4, 1], [6, 2, 3, 5, 4, 1]]),
    ]:
        for order in orders:
            page.find(f"[data-sort={column}]").click()
            assert page.listed() == order
    assert page.text("th[aria-sort=descending]") == "name"


@pytest.mark.parametrize("size", [(1400, 700), HALF_SCREEN, PHONE], ids=str)
def test_each_action_brings_its_result_into_the_window(page, run, size):
    page.open(run, size)
    assert not page.can_see("#boxes")
    page.find("#pins button").click()
    assert page.can_see("#boxes")
    assert page.can_see("#details h2")
    page.click("#rows [data-storage='6']")
    assert "Storage 6" in page.text("#details h2")
    assert page.can_see("#details h2")
    assert page.can_see("#rows .selected")
    whole = page.limits("storages", "y")
    page.script("scrollTo(0, document.body.scrollHeight)")
    page.find("#details [data-zoom]").click()
    assert page.can_see("#boxes")
    assert np.ptp(page.limits("storages", "y")) < np.ptp(whole) / 4
    page.find("#hazards button").click()  # which that zoom leaves out
    assert page.limits("storages", "y") == whole
    page.click("#pools tr[data-pool]")
    assert page.can_see("#boxes")
    assert page.can_see("#details h2")


def test_a_holders_name_outranks_source_text_and_the_other_matches_are_offered(page, runner_runs):
    run = runner_runs["shared"]
    page.open(run)
    for name in "runner.workspace", "self.workspace", "workspace":
        assert page.search(name) == [run.hazards[0].storage]
        assert f"Storage {run.hazards[0].storage}:" in page.text("#details")
    page.find("#count [data-way='source text']").click()
    assert len(page.listed()) > 10
    assert len(page.search("runner.layers[*].weight")) == 2


def test_all_that_the_page_prints_of_a_storage_finds_it(page, runner_runs):
    run = runner_runs["shared"]
    page.open(run)
    printed = """
        const id = arguments[0], row = document.querySelector(`#rows [data-storage="${id}"]`);
        row.click();
        const card = document.querySelector(`.card:has([data-storage="${id}"])`);
        const parts = "code, b, td:not(:has(*)), td > .faint, .label, .note, .link:not([data-storage]), h3, pre span";
        return [row, document.getElementById("details"), card]
          .flatMap((area) => [...area?.querySelectorAll(parts) ?? []])
          .filter((node) => !node.matches("h2 *, .card .label, .card h3:has(.badge)"))
          .map((node) => node.textContent);
    """
    misses = """return arguments[1].filter((text) =>
        !search(text).ways.some((way) => way.storages.some((storage) => storage.id === arguments[0])))"""
    for key in page.listed():
        texts = set(page.script(printed, key)) - {"freed", "no name"}  # which stand for a lack of one
        assert len(texts) > 8
        assert page.script(misses, key, list(texts)) == []


def test_the_page_flags_slices_and_a_weights_tooltip_has_its_own_shape(page, runner_runs):
    page.open(runner_runs["shared"])
    assert "runner.outputs[8], a float32[8, 1024] view of 32.0 KiB: 16 times its size" in page.text("#slices")
    page.search("runner.head.weight")
    page.find("#details [data-zoom]").click()
    page.settle()
    page.point_at(*np.median(page.pixels(EXTERNAL), axis=0)).perform()
    tooltip = page.until(lambda: page.find("#tooltip").text)
    assert "runner.head.weight" in tooltip
    assert "float32[1024, 64]" in tooltip


@pytest.mark.parametrize("size", [DESKTOP, HALF_SCREEN, PHONE], ids=str)
def test_nothing_is_wider_than_the_window_and_no_word_is_broken(page, runner_runs, size):
    page.open(runner_runs["shared"], size)
    too_wide = """return [document.documentElement, ...document.querySelectorAll("#list, #pools, #details, .card")]
        .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.id || node.tagName)"""
    page.until(lambda: page.script(too_wide) == [])  # Bokeh follows a change of size a frame later
    broken, count = page.script("""
        const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
        let count = 0;
        for (let node; (node = walker.nextNode()); ) {
          for (const word of node.parentElement.closest("script") ? [] : node.data.matchAll(/\\w+/g)) {
            const range = new Range();
            range.setStart(node, word.index);
            range.setEnd(node, word.index + word[0].length);
            if (range.getClientRects().length > 1) broken.push(word[0]);
            count++;
          }
        }
        return [broken, count]""")
    assert broken == []
    assert count > 500


def test_the_curve_counts_shared_bytes_once_as_the_commands_do(page, random_runs):
    run = max(random_runs, key=lambda run: len(run.storages))
    for storage in run.storages:
        storage.device = "cpu"
    run.recording.holders.clear()
    page.open(run)
    storages = run.storages
    assert peak(storages).nbytes < sum(storage.nbytes for storage in peak(storages).storages)
    for origin in sorted({storage.origin for storage in storages}):
        assert f"peaks at {format_nbytes(peak(storages).nbytes)}." in page.text("#peak")
        page.find(f"#legend input[value={origin}]").click()
        storages = [storage for storage in storages if storage.origin != origin]
    assert "The filters hide them all" in page.text("#details")


def test_a_hazard_with_no_storage_is_found_and_leads_to_its_graph(page, run):
    run.hazards[:] = [Hazard("stale", "`decode` has baked in `settings.scale`.\n  read at  model.py:40", None, 2)]
    page.open(run)
    for query in "settings.scale", "model.py:40":
        assert page.search(query) == []
        assert "decode has baked in settings.scale" in page.text("#details")
    page.find("#hazards button").click()
    assert "12 replays" in page.text("#details")


def test_a_finger_on_the_chart_scrolls_the_page(page):
    send = page.browser.execute_cdp_cmd
    send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    try:
        page.open(Liveness(Recording([Storage(1, "cpu", 64, 64, "external", 0)])), PHONE)
        for kind, y in ("touchStart", 650), ("touchMove", 600), ("touchMove", 550), ("touchEnd", 550):
            send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}]})
        page.until(lambda: page.script("return scrollY") > 0)
    finally:
        send("Emulation.setTouchEmulationEnabled", {"enabled": False})


def test_a_storage_far_thinner_than_a_pixel_is_drawn_and_can_be_clicked(page):
    storages = [
        Storage(1, "cpu", 2**20, 2**30, "external", 0, 10**9),
        Storage(2, "cpu", 2**46, 4, "blob", 10**9 + 1),
        Storage(3, "cpu", 2**47, 2**30, "external", 5),
    ]
    page.open(Liveness(Recording(storages)))
    page.point_at(*np.median(page.pixels(THIN_BLOB), axis=0)).click().perform()
    page.until(lambda: "Storage 2: 4 B" in page.find("#details").text)


def test_names_with_markup_stay_text(page, marked_up, markup):
    page.open(marked_up, title=markup[0])
    page.find("#pins button").click()
    page.point_at(*np.median(page.pixels(PINNED), axis=0)).perform()
    for part in "h1", "#hazards", "#pins", "#pools", "#rows", "#details", "#tooltip", "#capture", "footer":
        page.until(lambda part=part: markup[1] in page.find(part).text)
    assert page.browser.find_elements("css selector", "img, #injected") == []


def test_an_empty_recording_says_so(page):
    page.open(Liveness(Recording()))
    assert "no storages" in page.find("#details").text
    assert "no graphs, so nothing was checked" in page.text("#hazards")
