"""A real browser, for the pages."""

import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def tab(browser):
    """A page that fails its test on a script error, or on any request for more than the file itself."""
    page, faults = browser.new_context().new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on(
        "request",
        lambda request: (
            request.is_navigation_request() or request.url[:5] in ("data:", "blob:") or faults.append(request.url)
        ),
    )
    yield page
    page.context.close()
    assert not faults
