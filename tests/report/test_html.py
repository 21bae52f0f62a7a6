"""The page in a real browser."""

import shutil

import pytest

from gradcheck.report import html
from gradcheck.report.changes import compare
from gradcheck.report.text import printable


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Afterwards the page must have had no error and asked for nothing else."""
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    path = tmp_path / "report.html"

    def show(*arguments):
        path.write_text(html.render(*arguments), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert (errors, requests) == ([], [path.as_uri()])


@pytest.fixture
def runs(make_run, wrong):
    ours = {"Sin/a/float32": wrong, "Sin/a/float64": "pass", "Exp/a/float32": "pass"}
    theirs = {"Sin/a/float32": "pass", "Sin/a/float64": "unsupported"}
    return [make_run(ours), make_run(theirs, "other", mode="native")]


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_a_failure_shows_its_tensors_graph_operator_and_command(show, runs):
    page = show(runs)
    assert texts(page, "#matrix td") == ["1/1", "–", "1/2", "1/2"]
    assert "that other 1.0 computes itself" in page.inner_text("#runs")
    assert page.inner_text(".blame") == "Operator at fault: Cos in the gradient graph (output 'c')"
    assert texts(page, ".wanted td") == ["1", "2", "?", "4"]
    assert texts(page, ".got td") == ["1", "-2", "3", "4"]
    classes = [cell.get_attribute("class").split() for cell in page.locator(".heat td").all()]
    assert classes == [[], ["off", "worst"], ["unknown"], []]
    assert texts(page, "svg text") == ["x [2, 2]", "Sin", "y [2, 2]"]
    assert page.inner_text(".rerun pre") == "gradcheck run --include Sin/a/float32"


def test_filters_and_cells_narrow_the_list(show, runs):
    page = show(runs)
    page.click("#matrix tbody tr:last-child td:last-child button")
    assert texts(page, "summary .badge") == ["unsupported", "pass"]
    page.click("text=Show all")
    page.select_option("#dtype", "float64")
    assert texts(page, "summary code") == ["Sin/a/float64"] * 2
    page.select_option("#dtype", "")
    page.fill("#search", "WRONG cos")
    assert texts(page, "summary code") == ["Sin/a/float32"]
    page.fill("#search", "")
    page.select_option("#status", "unexpected")
    assert texts(page, "#matrix tbody th") == ["Sin"]
    page.select_option("#backend", "1")
    assert "none match" in page.inner_text("#scope")


def test_a_change_leads_to_its_result(show, runs):
    page = show(runs, [compare(runs[1], runs[0])])
    assert texts(page, ".change .badge") == ["regressed", "fixed", "added"]
    page.click(".change button")
    assert texts(page, "summary code") == ["Sin/a/float32"]


def test_text_stays_text_and_a_narrow_window_does_not_scroll_sideways(show, marked_up, markup, runs):
    page = show([marked_up, *runs], [compare(runs[0], marked_up)])
    page.set_viewport_size({"width": 340, "height": 700})
    page.select_option("#backend", "0")
    assert page.text_content(".message") == printable(markup)
    assert page.locator("#bold").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_large_report_draws_only_a_page_of_results(show, make_run, wrong):
    results = {f"Op{i % 20}/c{i}/float32": "pass" if i % 9 else wrong for i in range(2000)}
    page = show([make_run(results, f"engine{n}") for n in range(12)])
    assert "24,000" in page.inner_text("#scope")
    assert page.locator(".result").count() == 50
    page.click(".more")
    assert page.locator(".result").count() == 100
