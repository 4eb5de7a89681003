"""The status page and the HTML report in a real browser, after a client chose a hostile name."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from clients import ask
from servers import PATIENCE
from tokentap import Tap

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
