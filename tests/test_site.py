"""The server's site, in a real browser."""

import re

from playwright.sync_api import expect

from kernelcup.contest.finals import Final
from kernelcup.contest.reading import read_contest
from kernelcup.model.options import Limits
from kernelcup.results.store import Store
from serving import (
    CONTEST,
    HIDDEN_ROWS,
    OVERFITTED,
    STORE,
    Visitor,
    hours_from_now,
    invite,
    server_thread,
    sign_in,
    stored_run,
)
from support import BLEND, PLAIN

MARKUP = "<img src=x onerror=alert(1)>"
RIVAL = "a rival with a name that is far too long for any column"
WIDTHS = (1440, 360)


def test_an_entrant_and_an_organiser_use_every_page(page, judge_on):
    (ada,), (olga,) = invite("ada", team=MARKUP), invite("olga", organiser=True)
    invite(RIVAL)
    requested, complaints = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: "Security Policy" in message.text and complaints.append(message.text))
    with server_thread(judge_on("cpu"), start=hours_from_now(-9), deadline=hours_from_now(30)) as url:
        page.goto(url)
        expect(page.locator("#results")).to_contain_text("No run has been ranked yet")
        expect(page.locator(".clock time")).to_have_text(re.compile(r"1d 05:5\d:\d\d"))
        stored_run(5e6, RIVAL)
        expect(page.locator(".standings")).to_contain_text("a rival")

        sign_in(page, url, "not a token")
        expect(page.get_by_role("alert")).to_contain_text("does not know that token")
        sign_in(page, url, ada)
        source = f"{PLAIN.read_text()}\nprint({MARKUP!r})\n"
        page.get_by_label("Entry", exact=True).set_input_files(
            {"name": "mine.py", "mimeType": "", "buffer": source.encode()}
        )
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".hero .pill.good")).to_have_text("accepted")
        page.get_by_role("button", name="Choose for the final").click()
        expect(page.locator(".notice.cold")).to_contain_text("has chosen this entry")
        run_page = page.url
        page.goto(f"{url}/tasks/blend")
        expect(page.locator("tr.own .name")).to_have_text(MARKUP)
        with page.expect_download() as download:
            page.get_by_role("link", name="Download the starter").click()
        assert "custom_kernel" in download.value.path().read_text()

        page.get_by_role("button", name="Sign out").click()
        assert page.goto(run_page).status == 401
        sign_in(page, url, olga)
        expect(page.locator("#list")).to_contain_text("mine.py")
        for path in (
            "",
            "tasks/blend",
            "tasks/none",
            "submissions",
            "organiser",
            "sign-in",
            "submissions/1",
        ):
            page.goto(f"{url}/{path}")
            assert page.locator("main img").count() == 0
            for width in WIDTHS:
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") == width, path
        page.get_by_text("Take it off the board").click()
        page.get_by_label("Reason").fill(MARKUP)
        page.get_by_role("button", name="Withdraw").click()
        expect(page.locator("main .notice.bad")).to_contain_text(MARKUP)
        page.get_by_role("button", name="Reinstate").click()
        expect(page.locator("main .notice.bad")).to_have_count(0)
        page.goto(f"{url}/docs")
        page.get_by_text("/api/boards").click()
        expect(page.locator(".opblock-body")).to_contain_text("score_us")
    assert not complaints and all(address.startswith(url) for address in requested)


def test_a_published_final_on_a_phone(page, judge_on):
    (ada, _), judge = invite("ada", "bo"), judge_on("cpu")
    stored_run(30, "ada", -3, source=OVERFITTED), stored_run(20, "bo", -2, source=PLAIN.read_text())
    page.set_viewport_size({"width": min(WIDTHS), "height": 800})
    with server_thread(judge, judging=False) as url, Store(STORE, writing=True) as store:
        sign_in(page, url, ada)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        final = Final(read_contest(CONTEST), store)
        final.publish(list(final.judge(judge, Limits(), again=False)))
        page.locator(".card", has_text="Your team in the final").get_by_role("link").click()
        expect(page.locator("pre.wrap")).to_contain_text(f"rows={HIDDEN_ROWS}")

        page.goto(f"{url}/tasks/blend")
        expect(page.locator(".record .dot")).to_have_count(2)
        expect(page.locator(".grid").first).to_contain_text(str(HIDDEN_ROWS))
        page.locator(".board").get_by_role("link").click()
        expect(page.locator(".hero")).to_contain_text("By bo")
    changed = {"task": str(BLEND), "hidden_tests": [{"rows": 5003}]}
    with server_thread(judge, judging=False, tasks=[changed]) as url, Visitor(url) as anyone:
        assert {"rows": 5003} not in anyone.read("/api/tasks/blend")["tests"]


def test_a_form_from_another_site_does_nothing(page, judge_on):
    (ada,) = invite("ada")
    run = stored_run(100, "ada")
    with server_thread(judge_on("cpu"), judging=False) as url, Visitor(url) as anyone:
        sign_in(page, url, ada)
        key = page.locator("[name=key]").first.input_value()
        # Another port of the same host, to which the browser does send the cookie.
        with server_thread(judge_on("cpu"), judging=False) as other:
            fields = (
                f'<input name=key value="{key}"><input name=reason value=x><input name=token value="{ada}">'
            )
            for action in (f"runs/{run.id}?action=withdraw", "sign-in"):
                form = f'<form method=post action="{url}/{action}">{fields}<button>Go</button></form>'
                page.route(
                    f"{other}/",
                    lambda route, _, form=form: route.fulfill(body=form, content_type="text/html"),
                )
                page.goto(other)
                page.get_by_role("button").click()
                expect(page.get_by_role("alert")).to_contain_text("came from another site")
        assert len(anyone.read("/api/standings")["rows"]) == 1
