"""The status page and the HTML report in a real browser."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from clients import ask
from servers import PATIENCE, Servers
from tokentap import TOKENTAP, Tap

SCRIPT = "<script>alert(1)</script>"
MODELS = [SCRIPT, "\"'><img src=x onerror=alert(2)>", "\x1b[31mred\x1b[0m"]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    """Fails the test if the page logs an error, opens a dialog or loads from elsewhere."""
    page, troubles, loaded = browser.new_page(), [], []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("console", lambda line: line.type == "error" and troubles.append(line.text))
    page.on("pageerror", lambda error: troubles.append(error.message))
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: loaded.append(request.url))
    yield page
    elsewhere = [url for url in loaded if not url.startswith((page.url, "data:"))]
    page.close()
    assert (troubles, elsewhere) == ([], [])


@pytest.fixture
def tap(servers, llama):
    return Tap(servers, llama)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo's status page. Once its server has been overloaded, every minute has misses."""
    with Servers(tmp_path_factory.mktemp("demo")) as servers:
        servers.start("demo", TOKENTAP, "demo", "--admin-listen", "127.0.0.1:0")
        yield servers.url("demo", "admin on")


def send_hostile_names(tap):
    for model in MODELS:
        list(ask(tap.url, model=model, stream=True))
    assert {record["model"] for record in tap.records(len(MODELS))} == set(MODELS)


def assert_names_are_text(page):
    for text in *MODELS[:2], "[31mred":
        expect(page.locator("body")).to_contain_text(text, timeout=PATIENCE * 1000)
    assert "\x1b" not in page.content()
    assert page.locator("img").count() == 0
    assert page.locator("svg").count() > 0


def test_the_report_shows_names_as_text(tap, page, tmp_path):
    send_hostile_names(tap)
    file = tmp_path / "report.html"
    file.write_text(tap.report("--format=html", "--by=model"))
    page.goto(file.as_uri())
    assert_names_are_text(page)
    assert page.locator("script").count() == 0


def test_the_status_page_comes_to_show_names_as_text(tap, page):
    page.goto(tap.admin)
    expect(page.locator("body")).not_to_contain_text(SCRIPT)
    send_hostile_names(tap)
    assert_names_are_text(page)


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("width", [1280, 375])
def test_the_first_screen_says_why_the_demo_misses(demo, page, scheme, width):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 812})
    page.goto(demo)
    expect(page.locator(".incident")).to_be_in_viewport(ratio=1, timeout=PATIENCE * 1000)
    assert page.evaluate("document.documentElement.scrollWidth") == width

    rankings = page.locator(".rankings figure")
    expect(rankings.locator("h4")).to_have_text(
        ["Input tokens", "Output tokens", "Concurrency", "Misses"]
    )
    expect(rankings.first.locator("li").first).to_contain_text("contracts")
    time = r"[\d.]+ m?s"
    miss = rf"TTFT {time}\s+500 ms\s+200\s+{time}\s+{time}\s+.* ago\s+[\d,]+ tokens\s+\d+ \("
    expect(page.locator(".requests").first).to_contain_text(re.compile(miss), use_inner_text=True)


def test_a_selected_id_stays_selected(demo, page):
    page.clock.install()
    page.goto(demo)
    page.locator(".id").first.click()
    expect(page.locator("#paused")).to_be_visible()
    selected = page.evaluate("getSelection().toString()")
    page.clock.run_for(5000)
    page.wait_for_timeout(500)
    assert selected.startswith("req-")
    assert page.evaluate("getSelection().toString()") == selected

    page.locator("h1").click()
    expect(page.locator("#paused")).to_be_hidden()


def test_an_update_keeps_the_focus_and_the_place_in_a_table(demo, page):
    page.set_viewport_size({"width": 390, "height": 812})
    page.goto(demo)
    table = page.locator(".requests").first
    table.focus()
    table.evaluate("table => table.scrollLeft = 100")
    uptime = page.locator("header p")
    expect(uptime).not_to_have_text(uptime.inner_text(), timeout=PATIENCE * 1000)
    expect(table).to_be_focused()
    assert table.evaluate("table => table.scrollLeft") == 100


def test_selected_text_does_not_hide_that_the_tap_is_gone(demo, page):
    page.goto(demo)
    page.locator(".id").first.click()
    expect(page.locator("#paused")).to_be_visible()
    page.route(page.url, lambda route: route.fulfill(body="Another program has the port."))
    expect(page.locator("#gone")).to_be_visible(timeout=PATIENCE * 1000)
