"""`report html`, in a real browser."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By

from tests.pool.archive import made_up
from tests.pool.reports.ads import MARCH, gpu, job
from tests.pool.reports.timelines import timed

pytestmark = pytest.mark.node
MARKUP = '</td></title><script>document.title="run"</script><img src=x onerror="alert(1)">&amp;'


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location, driver = shutil.which("chromium") or "", shutil.which("chromedriver")
    assert options.binary_location and driver, "install Debian's chromium and chromium-driver"
    quiet = "background-networking", "component-update", "sync", "quic", "gpu", "dev-shm-usage"
    flags = [
        "--headless",
        "--no-first-run",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--window-size=1200,900",
    ]
    for flag in *flags, *(f"--disable-{name}" for name in quiet), *["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


def show(browser, command, ads, *options):
    result = command.report("html", ads, *options, "-o", "page.html")
    assert (result.code, result.out) == (0, ""), result.err
    browser.get((command.folder / "page.html").as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def column(browser, table, number):
    return [cell.text for cell in find(browser, f"[aria-label='{table}'] tbody td:nth-child({number})")]


def test_the_pool_s_figures_plots_and_sorting(browser, command):
    ads = [
        job(1, "user10", hours=9, gpus=[1.0]),
        job(2, "user2", at=48, hours=18, gpus=[0.25]),
        job(3, "user3", at=48, hours=20, gpus=[gpu(None, 1)], GpusProvisioned=60, AssignedGPUs=None),
    ]
    show(browser, command, ads, "--rates", command.file("Model,PerHour\n*,1\n", "rates.csv"))
    assert [tile.text for tile in find(browser, ".tiles b")] == ["1,227.00", "13.50", "13.50", "1,200.00"]
    assert "Covers 2026-03-01 00:00 UTC to 2026-03-03 20:00 UTC" in find(browser, "#coverage")[0].text

    def sorted_by(number, table="GPU-hours by owner"):
        find(browser, f"[aria-label='{table}'] th button")[number].click()
        return column(browser, table, 1)

    assert sorted_by(0) == ["user2", "user3", "user10"]
    assert sorted_by(1) == ["user3", "user2", "user10"]
    assert sorted_by(1) == ["user10", "user2", "user3"]
    assert sorted_by(5) == ["user10", "user2", "user3"]
    assert sorted_by(5) == ["user2", "user10", "user3"]
    assert sorted_by(7, "Cost by owner") == ["user3", "user2", "user10"]
    assert column(browser, "Cost by owner", 8) == ["1,200.00", "18.00", "9.00"]

    show(browser, command, ads[:2])
    heights = [part.rect["height"] for part in find(browser, "#timeline i")]
    assert [height / heights[0] for height in heights] == pytest.approx([1, 0.5, 1.5], abs=0.02)
    assert len(find(browser, "#timeline .stack")) == 3 and column(browser, "GPU-hours by outcome", 1) == [
        "completed"
    ]


def test_a_job_s_page(browser, command):
    show(browser, command, [job(1, gpus=[0.9, 0.0])], "1.0")
    assert browser.title == "Job 1.0"
    track, filled = find(browser, ".track")[0], find(browser, ".track i")[0]
    assert filled.rect["width"] / track.rect["width"] == pytest.approx(0.45, abs=0.01)
    assert [setting.text for setting in find(browser, "#advice code")] == ["request_gpus = 1"]


@pytest.mark.parametrize("options", [[], ["1.0"]])
def test_users_text_stays_text(browser, command, options):
    command.lease(MARKUP, "GPU-00000000", "2026-03-01", "2026-03-02", f"--reason={MARKUP}")
    ad = job(1, MARKUP, gpus=[gpu(0.0, model=MARKUP)], JobBatchName=MARKUP, ProjectName=MARKUP, Cmd=MARKUP)
    show(browser, command, [ad], *options)
    assert len(find(browser, "script")) == 1 and not find(browser, "img")
    assert MARKUP in [cell.text for cell in find(browser, "td, dd")]


def test_a_gap_is_shown_and_keeps_the_bill_off_the_page(browser, command):
    rates = command.file("Model,PerHour\n*,1\n", "rates.csv")
    show(browser, command, [job(9000)], "--since", "2026-01-01", "--rates", rates)
    assert "reaches back only to" in find(browser, "#warnings")[0].text
    assert not column(browser, "Cost by owner", 1)


def test_a_history_without_gpus(browser, command):
    show(browser, command, [job(1, gpus=[])])
    assert "No job held a GPU." in find(browser, "main")[0].text


def test_a_failure_keeps_the_old_page(command):
    command.file("old", "page.html")
    assert command.report("html", "no history", "-o", "page.html").code == 1
    assert (command.folder / "page.html").read_text() == "old"
    assert "cannot write absent/page.html" in command.report("html", [job(1)], "-o", "absent/page.html").err


LONG = "a_very_long_name_" * 8
CUT_OFF = """
return [...document.querySelectorAll("html, body *")].filter(it => it.checkVisibility()
    && (it.getBoundingClientRect().right > document.documentElement.clientWidth + 1
        || it.matches("section, td") && it.scrollWidth > it.clientWidth + 1
        || it !== document.documentElement && getComputedStyle(it).overflow !== "visible")
).map(it => it.outerHTML.slice(0, 150))
"""


def test_only_the_page_scrolls_and_nothing_is_cut_off(browser, command):
    command.lease(LONG)
    ads = [job(n, f"user{n}", at=24 * n, hours=20, gpus=[0.0], AcctGroup=f"{LONG}.a") for n in range(1, 31)]
    rates = command.file("Model,PerHour,FreeHours,CO2\n*,1000,5,350\n", "rates.csv")
    command.report("cost", ads, "--rates", rates, "--by", "group,owner", "--invoice-dir", ".")
    command.report("html", ads, "1.0", "-o", "job.html")
    show(browser, command, [job(31, LONG, hours=22), *ads], "--rates", rates, "--by", "group,owner")
    assert len(list(filter(None, column(browser, "GPU-hours by owner", 1)))) == 15
    for box in find(browser, ".more input"):
        box.click()
    assert len(list(filter(None, column(browser, "GPU-hours by owner", 1)))) == 31
    pages = list(command.folder.glob("*.html"))
    assert len(pages) == 4
    try:
        for page in pages:
            browser.get(page.as_uri())
            for width in 360, 870, 1160:
                metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
                browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
                assert browser.execute_script(CUT_OFF)[:3] == [], (page.name, width)
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_the_capacity_review_s_plots(browser, command):
    inventory = command.file("Machine,Model,Count\nnode1,A100,2\n", "inventory.csv")
    show(browser, command, [job(1, hours=10, gpus=[0.8], QDate=MARCH - 7200)], "--inventory", inventory)
    assert find(browser, "#conclusions .verdict")[0].text == "blocked"
    widths = [it.rect["width"] for it in find(browser, "[aria-label*='installed hours'] .stack i")]
    assert [width / sum(widths) for width in widths] == pytest.approx([0.4, 0.1, 0.5], abs=0.01)
    assert "2h" in find(browser, "[aria-label*='first start']")[0].text


def test_a_job_s_timeline_is_plotted_to_scale(browser, command):
    show(browser, command, [timed(1, (10, 1.0, 8000), (5, None, None), (25, 0.25, 2000))], "1.0")
    for plot in find(browser, "#timeline .steps"):
        bars = [bar.rect for bar in find(plot, "i")]
        heights = [bars[number]["height"] / plot.rect["height"] for number in (0, 39)]
        assert heights == pytest.approx([1, 0.25], abs=0.01)
        assert (bars[10]["x"] - plot.rect["x"]) / plot.rect["width"] == pytest.approx(0.25, abs=0.01)
    assert len(find(browser, "#timeline i.unmeasured")) == 2 * 5


def open_archive(browser, command, **size):
    known = made_up.build(command.folder / "archive", **size)
    result = command("report", "html", "--archive", "archive", "--leases", known.leases, "-o", "page.html")
    assert result.code == 0, result.err
    browser.get((command.folder / "page.html").as_uri())
    assert browser.get_log("browser") == []
    return known


def point_at(browser, machine, strip, part):
    """The readout for one of a machine's four GPUs, at that part of the period."""
    canvas = browser.find_element(By.XPATH, f"//span[.='{machine}']/following-sibling::canvas")
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", canvas)
    across, down = (part - 0.5) * canvas.rect["width"], (strip - 1.5) / 4 * canvas.rect["height"]
    ActionChains(browser, duration=0).move_to_element_with_offset(canvas, across, down).perform()
    return find(browser, "#readout")[0].text


@pytest.mark.parametrize("days", [2, 4])
def test_the_page_opens_with_every_hour_s_cause_and_a_strip_for_each_gpu(browser, command, days):
    known = open_archive(browser, command, days=days)
    assert find(browser, "main > *")[0].get_attribute("id") == "timeline"
    shown = dict(it.text.rstrip("%").split() for it in find(browser, "#timeline .legend span"))
    expected = {cause: 100 * amount / known.installed for cause, amount in known.hours.items()}
    assert {cause: float(part) for cause, part in shown.items()} == pytest.approx(expected, abs=0.3)
    hour = 1 / 24 / days
    assert point_at(browser, "b0000-3", 0, 5.1 * hour).endswith("05:00 UTC: a job, about 100% busy (user1)")
    assert point_at(browser, "b0000-7", 1, 0.4).endswith("its machine was down (site)")
    assert point_at(browser, "b0000-9", 3, 5.1 * hour).endswith("free, with no demand")
    assert point_at(browser, "b0000-9", 3, 10.1 * hour).endswith("free while GPU jobs waited")
    offline = browser.execute_script(
        "return [...arguments[0].getContext('2d').getImageData(5, 0, 1, 1).data]", find(browser, "canvas")[-1]
    )
    assert offline == [0x8C, 0x2F, 0x39, 255]


def test_many_gpus_have_thin_strips_and_can_be_searched(browser, command):
    open_archive(browser, command, gpus=200, days=2)
    assert sum(it.get_property("height") for it in find(browser, ".many canvas")) == 200
    find(browser, "#search")[0].send_keys("B0003-8")
    assert point_at(browser, "b0003-8", 0, 0.5).startswith("GPU-b0003032 on b0003-8")
    assert len(find(browser, "canvas")) == 1


def test_a_machine_on_which_many_owners_fail_is_named(browser, command):
    ads = [
        job(
            n,
            f"user{n % 5}",
            at=n,
            gpus=[gpu(0.5, n % 3)],
            LastRemoteHost=f"slot1@node{n % 3}",
            ExitCode=int(n % 3 == 0),
        )
        for n in range(1, 181)
    ]
    show(browser, command, ads)
    (named,) = find(browser, "#failures li")
    assert named.text.startswith("60 of 60 runs failed on") and "5 owners" in named.text
