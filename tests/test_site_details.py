"""What entrants and organisers meet on the site over a whole contest, in a real browser."""

import io
import re
import shutil
import zipfile

import pytest
from playwright.sync_api import expect

from kernelcup.contest.reading import read_contest
from kernelcup.contest.tickets import Tickets
from kernelcup.model.run import CaseResult, Verdict
from kernelcup.results.store import Store
from serving import (
    CONTEST,
    RIGHT,
    STORE,
    Visitor,
    command,
    hours_from_now,
    invite,
    judged,
    publish_final,
    send,
    server_thread,
    sign_in,
    stored_run,
)
from support import BLEND

# Gives the lowest contrast between any text on the page and what lies behind it, by the formula of WCAG.
LOWEST_CONTRAST = """() => {
  const pen = Object.assign(document.createElement("canvas"), { width: 1, height: 1 }).getContext("2d");
  const luminance = (layers) => {
    for (const colour of layers) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const texts = [...document.querySelectorAll("body *")].filter((e) => e.firstChild?.data?.trim());
  return Math.min(...texts.map((element) => {
    const layers = [];
    for (let e = element; e; e = e.parentElement) layers.unshift(getComputedStyle(e).backgroundColor);
    const [back, front] = [luminance(layers), luminance([...layers, getComputedStyle(element).color])];
    return Math.max(back / front, front / back);
  }));
}"""
# Counts the lines on which the longest-spread word of an element's text lies.
LINES_OF_A_WORD = """(element) => Math.max(...[...element.firstChild.data.matchAll(/\\S+/g)].map((word) => {
  const range = new Range();
  range.setStart(element.firstChild, word.index);
  range.setEnd(element.firstChild, word.index + word[0].length);
  return new Set([...range.getClientRects()].map((box) => box.top)).size;
}))"""


@pytest.fixture(autouse=True)
def _quick_timers(page):
    """Pages look for news ten times as often, so that no test waits for them."""
    page.add_init_script("const later = setTimeout; setTimeout = (act, ms) => later(act, ms / 10);")


def settle(*scores_us):
    """Gives the oldest queued submissions these scores. None is a wrong answer."""
    with Store(STORE, writing=True) as store:
        tickets, tasks, runs = Tickets(store), read_contest(CONTEST).tasks, []
        for ticket, score_us in zip(tickets.unjudged(), scores_us, strict=False):
            runs.append(judged(store.submission(ticket.submission), tasks[ticket.task], score_us))
            tickets.settle(ticket, runs[-1])
    return runs


def test_an_entry_goes_to_the_task_that_was_meant_and_only_once(page):
    (ada,), tasks = (
        invite("ada"),
        [str(shutil.copytree(BLEND, name)) for name in ("first", "second", "third")],
    )
    with server_thread(tasks=tasks, limits={"ranked_per_hour": 3}) as url, Visitor(url, ada) as api:
        page.goto(f"{url}/tasks/second")
        expect(page.locator("main")).to_contain_text("pip install ./client")
        page.get_by_role("link", name="Upload an entry").click()
        sign_in(page, None, "mistyped"), sign_in(page, None, ada)
        expect(page.locator("[name=task]")).to_have_value("second")
        send(page, f"#!POPCORN leaderboard third\n{RIGHT}")
        expect(page.get_by_role("alert")).to_contain_text("is for third, and the form says second")

        page.goto(f"{url}/submissions?task=second")
        # The first click's request has reached the server before the second click sends the form again.
        page.locator("#upload").evaluate(
            """(form) => form.addEventListener("submit", () => {
              const first = new XMLHttpRequest();
              first.open("POST", form.action, false), first.send(new FormData(form));
            })"""
        )
        send(page, RIGHT)
        expect(page.locator("#waiting")).to_be_visible()
        for source in (RIGHT, f"#!POPCORN leaderboard third\n{RIGHT}"):
            page.get_by_role("link", name="Submissions").click()
            expect(page.locator("[name=task]")).to_have_value("second")
            send(page, source)
            expect(page.locator("#waiting")).to_be_visible()
        assert [status["task"] for status in api.read("/api/submissions")] == ["third", "second", "second"]

        page.goto(f"{url}/submissions")
        expect(page.locator("#limits")).to_contain_text(re.compile(r"The next is allowed at .*GMT\+9"))
        expect(page.get_by_role("button", name="Send")).to_be_disabled()
        page.locator("[name=mode]").select_option("test")
        expect(page.get_by_role("button", name="Send")).to_be_enabled()


def test_files_that_cannot_be_taken_are_named(page, cpu):
    (ada,), packed = invite("ada"), io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("submission.py", RIGHT), archive.writestr("tuning.txt", "128")
    with server_thread(cpu) as url:
        sign_in(page, url, ada), send(page, '{"cells": []}', "work.ipynb")
        expect(page.get_by_role("alert")).to_contain_text("work.ipynb is a notebook")
        page.go_back(), send(page, packed.getvalue(), "entry.zip")
        expect(page.locator("main")).to_contain_text("were left out: tuning.txt")


def test_the_list_always_marks_the_one_submission_that_goes_to_the_final(page):
    (ada,) = invite("ada")

    def expect_finalist(number, why):
        page.goto(f"{url}/submissions")
        expect(page.locator("#list tr", has_text="for the final")).to_have_text(
            [re.compile(rf"^\s*{number}.*{why}", re.S)]
        )

    def press(run, button):
        page.goto(f"{url}/runs/{run.id}"), page.get_by_role("button", name=button).click()

    with server_thread() as url, Visitor(url, ada) as api:
        api.order(RIGHT), api.order(RIGHT), sign_in(page, url, ada)
        first, second = settle(200, 100)
        expect_finalist(2, "best")
        press(first, "Choose for the final"), expect_finalist(1, "chosen")
        press(first, "Undo the choice"), expect_finalist(2, "best")
        press(first, "Choose for the final")
        with Store(STORE, writing=True) as store:
            store.save(judged(first.as_submission(), read_contest(CONTEST).tasks["blend"], None))
        expect(page.locator("main")).to_contain_text("has chosen this entry")
        expect_finalist(2, "best")
        expect(page.locator("#final")).to_contain_text(
            "is void, because its latest judgement is wrong answer"
        )
        expect(page.locator("#list tr").last).to_contain_text("wrong answer")
        page.goto(f"{url}/runs/{first.id}")
        page.get_by_role("link", name="its latest judgement").click()
        expect(page.locator(".hero .pill")).to_have_text("wrong answer")
        api.post(f"/api/runs/{second.id}/withdraw", json={"reason": "a mistake"})
        page.goto(f"{url}/submissions")
        expect(page.locator("#list tr", has_text="for the final")).to_have_count(0)


def test_a_run_says_where_it_stands_and_the_boards_explain_themselves(page):
    ada, _, _ = invite("ada", "bo", "cy")
    case = CaseResult(params={"rows": 32}, verdict=Verdict.ACCEPTED, time_us=250.0, stopped="budget")
    stored_run(100, "bo", -3), stored_run(125, "cy", -3, uncertainty_us=40.0)
    early = stored_run(250, "ada", -3, source=RIGHT, benchmarks=(case,))
    with server_thread() as url, Visitor(url, ada) as api:
        api.order(RIGHT)
    with server_thread(freeze=hours_from_now(0), deadline=hours_from_now(1)) as url:
        late = stored_run(50, "ada", 0)
        page.goto(f"{url}/tasks/blend")
        expect(page.locator(".board .place b")).to_have_text(["=1", "=1", "3"])
        expect(page.locator("#results")).to_contain_text("= marks a shared rank")
        expect(page.locator("#top")).to_contain_text("may still change: the queue holds 1 entry from before")
        settle(400)
        expect(page.locator("#top")).not_to_contain_text("may still change")

        page.goto(f"{url}/runs/{early.id}"), sign_in(page, None, ada)
        expect(page.locator("#placing")).to_contain_text("rank 3 of 3, 150.0% behind the leader.")
        expect(page.locator("main")).to_contain_text("* Sampling stopped at its budget")
        assert page.locator(".numbers").inner_text().split() == [str(n + 1) for n in range(RIGHT.count("\n"))]
        colours = page.locator(".source code span").evaluate_all(
            "all => all.map(e => getComputedStyle(e).color)"
        )
        assert len(set(colours)) > 2
        page.goto(f"{url}/runs/{late.id}")
        expect(page.locator("#placing")).to_contain_text(re.compile("rank 3 of 3.*The boards are frozen"))


def test_every_submission_and_every_row_can_be_reached(page):
    (ada, bo), (olga,) = invite("ada", "bo"), invite("olga", organiser=True)
    with server_thread() as url, Visitor(url, ada) as api, Visitor(url, bo) as other:
        other.order(RIGHT), api.order(RIGHT, name="Oldest.py")
        for _ in range(50):
            api.order(RIGHT, "test")
        settle(100, 200)
        for token in (ada, olga):
            sign_in(page, url, token)
            expect(page.locator("#list tbody tr")).to_have_count(50)
            page.get_by_role("link", name="Older").click()
            expect(page.locator("#list tbody tr").first).to_contain_text("Oldest.py")
            page.get_by_label("Filter by").fill("ADA oldest"), page.keyboard.press("Enter")
            page.wait_for_url(re.compile("words=ADA"))
            expect(page.locator("#list tbody tr")).to_have_count(1)
        page.get_by_role("link", name="blend", exact=True).click()
        page.locator(".board").get_by_role("link").first.click()
        expect(page.locator(".hero")).to_contain_text("By bo")
        expect(page.get_by_role("button", name="Choose")).to_have_count(0)

        (
            settle(*[None] * 50),
            publish_final(lambda submission: 10.0 if submission.entry.author == "ada" else 20.0),
        )
        page.goto(f"{url}/organiser")
        expect(page.locator("#final .name")).to_have_text(["ada", "bo"])
        expect(page.locator("#standings .name")).to_have_text(["bo", "ada"])
        command("ban", "ada", "--reason", "copied")
        expect(page.locator("#attention")).to_contain_text("This final is out of date")


def test_a_session_ends(page):
    (ada,), failed = invite("ada"), stored_run(None, "ada", -2, verdict=Verdict.WRONG_ANSWER, ranked=False)
    with server_thread(deadline=hours_from_now(-1)) as url:
        page.goto(f"{url}/runs/{failed.id}"), sign_in(page, None, ada)
        expect(page.locator(".hero .pill")).to_have_text("wrong answer")
        copied = page.context.cookies()
        assert ada not in str(copied)
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("link", name="Sign in")).to_be_visible()
        page.context.add_cookies(copied), page.goto(f"{url}/submissions")
        expect(page.get_by_role("alert")).to_contain_text("Your session has ended")

        for elsewhere in ("//localhost:1/", "/\\localhost:1/", "http://localhost:1/"):
            page.goto(f"{url}/sign-in?back={elsewhere}")
            expect(page.locator("[name=back]")).to_have_value("")
        sign_in(page, None, ada)
        expect(page.locator("#list")).to_be_visible()
        command("revoke", "ada")
        expect(page.get_by_role("alert")).to_contain_text("That token was revoked")


def test_an_open_page_follows_the_start_and_says_when_the_server_hangs(page):
    page.add_init_script(
        "const limit = AbortSignal.timeout; AbortSignal.timeout = (ms) => limit.call(AbortSignal, ms / 5);"
    )
    with server_thread(start=hours_from_now(2 / 3600)) as url:
        page.goto(f"{url}/tasks/blend")
        expect(page.locator("h1")).to_have_text("blend")
        page.goto(url)
        held = []
        page.route(f"{url}/", lambda route: held.append(route))
        expect(page.locator(".hero .pill:visible")).to_have_text("Not updating")
        expect(page.locator("#offline")).to_be_visible()
        page.unroute_all(behavior="ignoreErrors")
        expect(page.locator(".hero .pill:visible")).to_have_text("Live")


def test_a_phone_shows_numbers_times_and_whole_words_in_good_contrast(page):
    team = "The Extraordinarily Unpronounceable Warpspecialisers"
    (ada,) = invite("ada", team=team)
    page.set_viewport_size({"width": 360, "height": 800})
    with server_thread(start=hours_from_now(-1), deadline=hours_from_now(1)) as url, Visitor(url, ada) as api:
        api.order(RIGHT), api.order(RIGHT), api.order(RIGHT), sign_in(page, url, ada), settle(100, None)
        page.reload()
        assert re.match(
            r"1\s+entry.py.*\d\d:\d\d GMT\+9.*100.0 µs", page.locator("#list tr").last.inner_text(), re.S
        )
        for path in ("submissions", "submissions/1", "", "tasks/blend"):
            page.goto(f"{url}/{path}")
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            assert all(name.evaluate(LINES_OF_A_WORD) == 1 for name in page.locator("bdi:visible").all())
            for scheme in ("light", "dark"):
                page.emulate_media(color_scheme=scheme)
                assert page.evaluate(LOWEST_CONTRAST) >= 4.5, (path, scheme)
