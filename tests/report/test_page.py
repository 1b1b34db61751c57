"""The page in headless Chromium, used through its mouse and keyboard and judged by its text and pixels."""

import io
import shutil

import numpy as np
import pytest

from graphtrack.liveness import Liveness
from graphtrack.liveness.records import Recording, Storage
from graphtrack.report.html import write_page

pytest.importorskip("bokeh")
webdriver = pytest.importorskip("selenium.webdriver")

from PIL import Image  # noqa: E402  Bokeh brings it
from selenium.webdriver.common.keys import Keys  # noqa: E402
from selenium.webdriver.support.ui import Select, WebDriverWait  # noqa: E402

PINNED, OUTPUT, THIN_BLOB = (0xFF, 0x9F, 0x1C), (0xA9, 0xD1, 0x8A), (0x7D, 0x55, 0xA3)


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
        self.browser, self.path = browser, path

    def open(self, run, **options):
        write_page(run, self.path, **options)
        self.browser.get(self.path.as_uri())
        self.until(lambda: self.find("body").get_attribute("data-ready"))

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


@pytest.fixture
def page(browser, tmp_path):
    yield Page(browser, tmp_path / "page.html")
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
    page.point_at(0, 60).double_click().perform()
    page.until(lambda: 0 < len(page.pixels(OUTPUT)) <= len(before))


def test_search_finds_variables_lines_ops_and_ids_and_dims_the_rest(page, run):
    page.open(run)
    for query, ids in ("TAIL", [3]), ("model.py:43", [4]), ("model.py:4", []), ("add_kernel", [5, 4, 6]), ("2", [2]):
        page.find("#search").clear()
        page.find("#search").send_keys(query)
        page.until(lambda ids=ids: page.listed() == ids)
    assert "Storage 2" in page.find("#details").text
    page.until(lambda: len(page.pixels(PINNED)) == 0)


def test_search_leads_to_a_storage_on_another_device(page, run):
    page.open(run)
    page.find("#search").send_keys("window")
    page.until(lambda: "outside the filters" in page.find("#count").text)
    page.find("#search").send_keys(Keys.ENTER)
    assert page.listed() == [7, 8, 9]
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
    page.find("#pins button").click()  # a storage that the filters hide
    assert page.listed() == [5, 3, 4, 2, 6, 1]


def test_choosing_a_capture_goes_to_its_device(page, run):
    page.open(run)
    Select(page.find("#capture")).select_by_visible_text("warm-up of decode")
    assert page.listed() == [8, 9]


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
