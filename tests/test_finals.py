"""Seeing a contest through: rejudging, finals, the archive, exports and backups."""

import json
import shutil
import sqlite3
import subprocess
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from kernelcup import InputError, Verdict
from kernelcup.contest.reading import read_contest
from kernelcup.model.run import Environment
from kernelcup.results.contests import record_rules, stored_rules
from kernelcup.results.database import StoreUnusable
from kernelcup.results.scoreboard import Scoreboard
from kernelcup.results.store import Store
from serving import (
    BLEND_VERSION,
    CONTEST,
    RIGHT,
    STORE,
    WRONG,
    Visitor,
    command,
    command_json,
    hours_from_now,
    invite,
    publish_final,
    server_thread,
    stored_run,
    teams,
    write_contest,
)
from support import BLEND, VERDICTS, cli, make_run, write


def as_served(**settings):
    """Leaves the store as `serve` does."""
    contest = read_contest(write_contest(**settings))
    with Store(STORE, writing=True) as store:
        record_rules(store, contest.rules, contest.file)


def authors(*words):
    return [
        [row["author"] for row in board["rows"]] for board in command_json("leaderboard", *words)["boards"]
    ]


def archive(*words):
    return command("report", "--html", "-", *words).stdout


def test_what_does_not_count_is_on_no_board_wherever_its_runs_are_taken():
    invite("ada", "bo", "cy"), invite("olga", organiser=True), as_served(start=hours_from_now(-5))
    stored_run(1, "olga"), stored_run(2, "bo"), stored_run(3, "cy", -6), stored_run(4, "git's user")
    stored_run(100, "ada"), command("ban", "bo", "--reason", "copied")
    reasons = {run["author"]: run["excluded"] for run in command_json("history")["runs"]}
    assert reasons == {
        "olga": "organiser",
        "bo": "banned",
        "cy": "early",
        "git's user": "uninvited",
        "ada": None,
    }
    assert authors() == [["ada"]] and len(authors("--ignore-contest")[0]) == 5

    command("export", "runs.jsonl")
    assert "Withdrew 4" in command("import", "runs.jsonl", "--store", "season.db", "--runs-only").stdout
    assert authors("--store", "season.db") == [["ada"]]
    assert [row["team"] for row in command_json("standings", CONTEST, "--store", "season.db")["rows"]] == [
        "ada"
    ]
    # An old export must not undo what the organiser has done since.
    command("unban", "bo"), command("import", "runs.jsonl")
    assert authors() == [["bo", "ada"]]


def test_the_archive_holds_what_the_public_may_see_and_the_last_final_alone():
    stored_run(200, "ada", -4, source="early_secret"), stored_run(77, "bo", -2, source="late_secret")
    as_served(freeze=hours_from_now(-3), deadline=hours_from_now(1))
    assert "frozen" in archive() and not any(words in archive() for words in ("77.00", "_secret", ">bo<"))
    assert all(words in archive("--live") for words in ("77.00", "late_secret", "are live"))

    as_served(deadline=hours_from_now(-1))
    publish_final(lambda submission: 11.0 if submission.entry.author == "ada" else 22.0)
    publish_final(lambda submission: 44.0 if submission.entry.author == "ada" else 33.0)
    page = archive()
    assert all(
        words in page for words in ("<h1>Winter cup", "Final standings", "blend: the final", "late_secret")
    )
    assert page.count('class="board"') == 1 and "33.00" in page and "11.00" not in page
    assert "The final of blend" in command("leaderboard").stdout
    with server_thread(deadline=hours_from_now(-1), public_sources=False) as url, Visitor(url) as anyone:
        assert (
            anyone.get(f"/api/runs/{anyone.read('/api/boards')['boards'][0]['rows'][0]['id']}").status_code
            == 401
        )
    assert "_secret" not in archive()


def test_a_rejudge_reaches_every_submission_of_a_source_and_hides_the_contests_file(cpu):
    Path("cup").mkdir()
    contest = read_contest(write_contest().rename("cup/contest.yml"))
    source = f"import os\nprint('it has', os.path.getsize('{contest.file.resolve()}'))\n1 / 0\n"
    here = {
        "source": source,
        "environment": Environment(device=cpu.capacity.devices[0], timing_method="clock"),
    }
    stored_run(10, "ada", -3, **here), stored_run(11, "ada", -2, **here)
    with Store(STORE, writing=True) as store:
        record_rules(store, contest.rules, contest.file)
    assert authors("--all") == [["ada", "ada"]]
    words = ("rejudge", "--task", BLEND, "--again", "--device", "cpu", "--json", "-")
    (run,) = json.loads(cli(*words, PYTHONPATH=str(Path("cup").resolve())).stdout)["results"]
    assert run["output"].strip() == "it has 0" and authors("--all") == []


def test_a_final_is_refused_while_an_entry_has_no_judgement_on_the_present_version():
    write_contest()
    stored_run(500, "slowest"), stored_run(None, "eve", verdict=Verdict.UNSUPPORTED, ranked=False)
    waiting = [stored_run(10, "ada", task_version="0" * 12)]
    waiting.append(stored_run(None, "bo", verdict=Verdict.JUDGE_ERROR, ranked=False))
    waiting.append(stored_run(None, "fay", verdict=Verdict.TASK_ERROR, ranked=False))
    waiting.append(timed := stored_run(20, "di", task_version="0" * 12))
    stored_run(None, "di", 0, submission=timed.submission, entry=timed.entry, ranked=False)
    for run in waiting:
        refusal = command("finals", CONTEST, "--publish", expect=2).stderr
        assert "rejudge --task blend" in refusal and f"{run.id[:8]} by {run.author}" in refusal
        command("withdraw", run.id, "--reason", "cannot be judged")
    publish_final()
    assert "out of date for blend" in command("reinstate", stored_and_withdrawn().id).stderr
    for words in (["standings"], ["leaderboard", "--csv", "-"], ["leaderboard", "--markdown", "-"]):
        assert "out of date for blend" in command(*words).stdout


def test_a_final_is_not_published_where_an_entry_cannot_be_timed():
    source = (VERDICTS / "accept/triton_autotuned.py").read_text()
    stored_run(10, "ada", source=source), stored_run(500, "slowest", source=RIGHT), write_contest()
    shown = cli("finals", CONTEST, "--publish", "--device", "cpu", "--allow-weak-sandbox", expect=3).stdout
    assert "interpreter" in shown and command_json("standings")["phase"] == "running"


def test_a_rejudge_says_when_the_contest_still_has_the_earlier_task():
    shutil.copytree(BLEND, "blend"), stored_run(10, "ada", source=RIGHT), as_served(tasks=["blend"])
    write("blend/task.yml", (BLEND / "task.yml").read_text().replace("16", "17"))
    assert "do not count yet" in cli("rejudge", "--task", "./blend", "--device", "cpu").stderr


def stored_and_withdrawn():
    run = stored_run(5, "cy")
    command("withdraw", run.id, "--reason", "late")
    return run


@pytest.mark.parametrize("start", [1, -0.5])
def test_a_final_stays_with_its_round(start):
    (ada,) = invite("ada")
    stored_run(10, "ada", -2), write_contest(name=None), publish_final()
    second = {"name": None, "start": hours_from_now(start), "tasks": [str(BLEND), "trimul"]}
    with server_thread(**second) as url, Visitor(url, ada) as entrant:
        assert entrant.read("/api/contest")["phase"] == ("upcoming" if start > 0 else "running")
        assert ("trimul" in entrant.get("/api/tasks").text) == entrant.order(RIGHT).is_success == (start < 0)
        assert teams(entrant) == [] and authors() == []


def test_nobody_wins_a_final_that_everybody_fails():
    stored_run(10, "ada"), stored_run(20, "bo"), write_contest(), publish_final(lambda submission: None)
    assert [(row["rank"], row["points"]) for row in command_json("standings")["rows"]] == [
        (None, 0),
        (None, 0),
    ]
    for shown in (command("standings").stdout, command("leaderboard").stdout, archive()):
        assert (
            "No entry passed the final" in shown
            and "ranked yet" not in shown
            and 'class="rank1"' not in shown
        )


@pytest.mark.parametrize("key", ["start", "deadline", "public_sources"])
def test_a_server_without_the_file_cannot_open_a_contest_that_hides_something(key):
    as_served(**{key: False if key == "public_sources" else hours_from_now(1)})
    assert (
        "belongs to Winter cup"
        in cli("serve", "--port", 0, "--device", "cpu", "--allow-weak-sandbox", expect=2).stderr
    )


def test_a_backup_is_whole_while_a_server_runs_and_a_bare_copy_is_named():
    (ada,) = invite("ada")
    with server_thread() as url, Visitor(url, ada) as entrant:
        entrant.order(RIGHT).raise_for_status(), stored_run(10, "ada")
        cli("backup", "backups/first.db"), cli("backup", "backups/first.db", expect=2)
        subprocess.run(["cp", STORE, "bare.db"], check=True)
    whole = cli("leaderboard", "--store", "backups/first.db")
    assert "ada" in whole.stdout and not whole.stderr and not cli("leaderboard").stderr
    assert sqlite3.connect("backups/first.db").execute("SELECT count(*) FROM tickets, tokens").fetchall() == [
        (1,)
    ]
    for _ in range(2):
        assert "bare.db-wal, is not beside it" in cli("history", "--store", "bare.db").stderr


def test_a_server_whose_disk_is_full_is_unhealthy(monkeypatch):
    with server_thread() as url, Visitor(url) as monitor:
        assert monitor.get("/health").status_code == 200
        monkeypatch.setattr("kernelcup.contest.service.RESERVE_BYTES", psutil.disk_usage(".").total)
        assert monitor.get("/health").status_code == 507


@pytest.mark.parametrize(
    "name", ["علی\u200cرضا", "ශ්\u200dරී", "👩\u200d💻", "🏴\U000e0067\U000e0062\U000e007f"]
)
def test_a_name_may_have_joiners(name):
    assert command_json("invite", name)["invited"][0]["team"] == name
    for unseen in ("\u200d", "a\u202eb", "a\x1bb"):
        with pytest.raises(InputError, match="cannot be a name"):
            invite(unseen)


def test_the_api_takes_what_its_description_says(cpu):
    (ada,) = invite("ada")
    with server_thread(cpu) as url, Visitor(url, ada) as visitor:
        del visitor.headers["X-Popcorn-Cli-Id"]
        schemas = visitor.read("/openapi.json")["components"]["schemas"]
        assert (schemas["Upload"]["required"], schemas["Entry"]["required"]) == (["entry"], ["name", "files"])
        upload = {
            "entry": {"name": "mine", "files": {"mine.py": RIGHT}},
            "metadata": {"step": 7, "member": "bo"},
        }
        status = visitor.verdict(
            visitor.post("/api/submissions", json=upload).raise_for_status().json()["number"]
        )
        assert visitor.read(f"/api/runs/{status['run']}")["run"]["metadata"] == {"step": 7, "member": "ada"}
        assert visitor.post("/blend/x/test", files={"file": ("a.py", RIGHT)}).json()["results"][0]["passed"]
        refused = visitor.post("/blend/x/profile", files={"file": ("a.py", WRONG)})
        assert refused.status_code == 422 and "wrong_answer" in refused.json()["detail"]
        assert (
            "limit of 16 KiB"
            in visitor.post("/api/submissions", json=upload | {"metadata": {"a": "x" * 20000}}).text
        )


def test_an_upload_too_deeply_nested_to_store_is_not_queued():
    (ada,) = invite("ada")
    upload = json.dumps({"entry": {"name": "mine", "files": {"mine.py": RIGHT}}, "metadata": {"a": "LISTS"}})
    with server_thread() as url, Visitor(url, ada) as visitor:
        for lists, code in ((31, 200), (32, 400), (900, 400)):
            body = upload.replace('"LISTS"', "[" * lists + "]" * lists)
            answer = visitor.post("/api/submissions", content=body)
            assert (answer.status_code, "32 levels" in answer.text) == (code, code == 400)
        assert len(visitor.read("/api/submissions")) == 1


def test_a_run_that_is_stored_while_the_boards_are_drawn_shows_in_the_next_answer(monkeypatch):
    stored_run(20, "ada")
    notices = Scoreboard.notices

    def notices_after_a_run(scoreboard):
        monkeypatch.setattr(Scoreboard, "notices", notices)
        stored_run(10, "bo")
        return notices(scoreboard)

    monkeypatch.setattr(Scoreboard, "notices", notices_after_a_run)
    with server_thread() as url, Visitor(url) as anyone:
        for expected in (["ada"], ["bo", "ada"]):
            assert [row["author"] for row in anyone.read("/api/boards")["boards"][0]["rows"]] == expected


def test_a_ban_reaches_the_boards_although_the_store_once_failed_to_answer(monkeypatch):
    invite("ada", "bo"), stored_run(20, "ada"), stored_run(10, "bo"), as_served()
    with Store(STORE) as store:
        scoreboard = Scoreboard(store, stored_rules(store))
        assert len(scoreboard.standings().rows) == 2
        command("ban", "bo", "--reason", "copied")
        with monkeypatch.context() as patch, pytest.raises(InputError, match="I/O error"):
            patch.setattr(store, "summaries", Mock(side_effect=StoreUnusable(STORE, "disk I/O error")))
            scoreboard.standings()
        assert [row.team for row in scoreboard.standings().rows] == ["ada"]


def test_a_server_answers_in_pages_and_the_client_joins_them(monkeypatch):
    monkeypatch.setattr("kernelcup.server.routes.MOST_LISTED", 7)
    (ada, *_) = invite("ada", *(f"team{number}" for number in range(20)))
    with Store(STORE, writing=True) as store:
        known = {"task_version": BLEND_VERSION}
        authors = (f"team{n % 20}" if n % 3 else "ada" for n in range(250))
        store.save(*(make_run(100 + n // 2 * 0.1, author, **known) for n, author in enumerate(authors)))
    monkeypatch.setenv("KERNELCUP_TOKEN", ada)
    with server_thread() as url, Visitor(url) as anyone:
        first = anyone.read("/api/boards?all=1")
        assert (len(first["boards"][0]["rows"]), len(first["next"])) == (100, 1)
        assert len(anyone.read("/api/standings")["rows"]) == 7
        assert "`after` takes" in anyone.get("/api/boards?all=1&after=nonsense").json()["detail"]
        for words in (["leaderboard", "--all"], ["standings"]):
            assert command_json(*words, "--server", url) == command_json(*words)
        assert len(command_json("history", "--server", url)["runs"]) == 84


def test_a_teams_history_has_what_was_judged_locally_under_its_members_names(monkeypatch):
    (ada, _), _, (olga,) = invite("ada", "bo", team="Red"), invite("cy"), invite("olga", organiser=True)
    for hours, author in enumerate(["Red", "ada", "cy", "BO"], start=-5):
        stored_run(100, author, hours)

    def listed(*words):
        return [run["author"] for run in command_json("history", *words)["runs"]]

    with server_thread() as url:
        monkeypatch.setenv("KERNELCUP_TOKEN", ada)
        assert listed("--server", url) == listed("--server", url, "--author", "bo") == ["BO", "ada", "Red"]
        assert "no other's" in command("history", "--server", url, "--author", "cy", expect=2).stderr
        monkeypatch.setenv("KERNELCUP_TOKEN", olga)
        assert listed("--server", url, "--author", "red") == listed("--author", "red") == ["BO", "ada", "Red"]
    assert listed("--author", "bo") == ["BO"]
