"""The web page, as a browser sees it."""

import os
import re
import subprocess

import pytest

from kernelcup.results.store import Store
from support import BROWSER, cli, make_run

MARKUP = '"></pre></summary><script>document.title="seized"</script><img src=x>'
QUIET = ["--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def page(tmp_path):
    runs = [
        make_run(score_us, author, source, created=f"2026-01-0{day}T00:00:00+00:00")
        for day, (score_us, author, source) in enumerate(
            [(300, "ada", "first"), (400, "bo", "second"), (100, MARKUP, MARKUP), (200, "ada", "fourth")],
            start=1,
        )
    ]
    with Store(tmp_path / "kernelcup.db", writing=True) as store:
        store.save(*runs)
    cli("report", "--html", "boards.html")
    return tmp_path / "boards.html"


def test_the_page_refers_to_nothing_outside_itself(page):
    document = page.read_text()
    assert re.findall(r'(?:src|href)="([^"]*)', document) == ["#board1"]
    assert "url(" not in document and "default-src 'none'" in document


@pytest.mark.skipif(BROWSER is None, reason="there is no Chromium")
def test_a_browser_shows_the_board_its_charts_and_its_sources_as_text(page, tmp_path):
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    options = ["--headless", *QUIET, *as_root, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    document = subprocess.run(
        [BROWSER, *options, page.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout

    assert "<title>kernelcup leaderboards</title>" in document
    elements = re.sub(r'title="[^"]*"', "", document)
    assert "<script" not in elements and "<img" not in elements
    assert re.findall(r">(\w+)</span>\s*</code></pre>", elements)[-2:] == ["fourth", "second"]
    cases, record = document.split('class="chart cases"')[1].split('class="chart record"')
    assert (cases.count('class="dot'), record.count('class="dot')) == (3, 2)


def test_an_empty_store_gives_a_page_that_says_so_and_a_missing_one_an_error(tmp_path):
    assert "no store typo.db" in cli("report", "--html", "-", "--store", "typo.db", expect=2).stderr
    Store(tmp_path / "kernelcup.db", writing=True).close()
    assert "No run has been ranked yet" in cli("report", "--html", "-").stdout


def test_top_and_no_sources_cut_the_page(page):
    whole = page.read_text()
    assert "second" in whole and "can forge" in whole
    top = cli("report", "--html", "-", "--top", 2).stdout
    assert "fourth" in top and "second" not in top and "and 1 more" in top
    bare = cli("report", "--html", "-", "--no-sources").stdout
    assert "<pre>" not in bare and "<bdi>bo<" in bare


@pytest.mark.parametrize("tasks", [2, 600])
def test_a_large_store_gives_a_page_of_under_5_mb_that_says_what_it_left_out(tmp_path, tasks):
    source = "x = '<' & 1\n" * 1000
    runs = (make_run(9000 - n, f"{n:<60}.", source, task=f"task{n % tasks}") for n in range(3000))
    with Store(tmp_path / "kernelcup.db", writing=True) as store:
        store.save(*runs)
    assert "left out" in cli("report", "--html", "boards.html").stdout
    assert 1_500_000 < (tmp_path / "boards.html").stat().st_size < 5_000_000
