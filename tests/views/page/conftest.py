import shutil

import pytest


@pytest.fixture(scope="module")  # while it runs, Playwright holds this thread's event loop
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or pytest.skip("Debian's `chromium` is not on PATH")
    with playwright.sync_playwright() as driver:
        # No name resolves, so nothing can leave this machine.
        browser = driver.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )
        yield browser
        browser.close()


@pytest.fixture
def tab(browser):
    """`tab.complaints` has the console's errors and warnings, and any dialog."""
    with browser.new_context() as context:
        tab = context.new_page()
        tab.set_default_timeout(60_000)
        tab.complaints = []
        tab.on("console", lambda line: line.type in ("error", "warning") and tab.complaints.append(line.text))
        tab.on("pageerror", lambda error: tab.complaints.append(str(error)))
        tab.on("dialog", lambda dialog: (tab.complaints.append(dialog.message), dialog.dismiss()))
        yield tab
