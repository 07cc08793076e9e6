"""A contest's rules, on a local store."""

import json
import sqlite3
from datetime import datetime, timezone
from pathlib import Path

import pytest

from kernelcup import InputError, Options
from kernelcup.contest.finals import Final
from kernelcup.contest.reading import read_contest
from kernelcup.contest.roster import Roster
from kernelcup.contest.rules import Refusal
from kernelcup.model.options import Limits
from kernelcup.model.run import Environment
from kernelcup.results.store import Store
from serving import (
    CONTEST,
    HIDDEN_ROWS,
    OVERFITTED,
    STORE,
    hours_from_now,
    invite,
    stored_run,
    write_contest,
)
from support import BLEND, PLAIN, ROOT, cli, cli_json, write


def points(*words):
    return [
        (row["rank"], row["team"], row["points"]) for row in cli_json("standings", CONTEST, *words)["rows"]
    ]


def test_a_contest_file_is_read_from_its_own_folder_with_times_in_utc():
    for file in BLEND.glob("*.*"):
        write(f"cup/tasks/mine/{file.name}", file.read_text())
    text = """name: Winter cup
start: 2027-01-10 09:00+01:00
freeze: 2027-01-24 17:00 UTC
deadline: 2027-01-24 18:00
limits: {queued: 2}
tasks:
  - trimul
  - task: tasks/mine
    hidden_benchmarks: [{rows: 7}]
"""
    contest = read_contest(write("cup/contest.yml", text.replace("\n", "\r\n").encode("utf-16")))
    assert contest.schedule.start == datetime(2027, 1, 10, 8, tzinfo=timezone.utc)
    assert contest.schedule.freeze == datetime(2027, 1, 24, 17, tzinfo=timezone.utc)
    assert contest.schedule.deadline == datetime(2027, 1, 24, 18, tzinfo=timezone.utc)
    assert (list(contest.tasks), contest.quotas.queued) == (["trimul", "mine"], 2)
    assert contest.tasks["mine"].benchmarks == [{"rows": 32}]
    assert contest.final_tasks["mine"].benchmarks == [{"rows": 32}, {"rows": 7}]
    assert all(contest.final_tasks[name].version != task.version for name, task in contest.tasks.items())


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("tasks: [trimul]\ndedline: 2027-01-01", ":2: unknown key `dedline`. Did you mean 'deadline'"),
        ("tasks: [trimul]\ndeadline: soon", ":2: `deadline` is not a time"),
        ("tasks: [trimul]\ndeadline: 2027-01-24 18.30", ":2: `deadline` is not a time"),
        ("tasks: [trimul]\ndeadline: 2027-01-24+01:00", ":2: `deadline` is not a time"),
        ("tasks:\n- task: rmsnorm_h2048\n  hidden_tests: [{batch_size: 4k}]", ":3: `batch_size` is a number"),
        ("tasks: [trimul]\nstart: 2027-02-01\ndeadline: 2027-01-01", ":3: `deadline` comes before `start`"),
        ("tasks: [trimul]\nlimits: {queue: 1}", ":2: unknown key `queue`"),
        ("tasks: [trimul]\nlimits: {queued: -1}", ":2: in `limits`"),
        ("tasks:\n- trimul\n- trimull", ":3: There is no task 'trimull'"),
        ("tasks: [trimul, TriMul]", "two tasks are named trimul"),
        ("tasks: []", "has no tasks"),
        ("tasks:\n- task: rmsnorm_h2048\n  hidden_test: []", ":3: unknown key `hidden_test`"),
        ("tasks:\n- task: rmsnorm_h2048\n  hidden_tests: [{batch: 1}]", ":3: no case of rmsnorm_h2048 has"),
        ("tasks:\n- task: trimul\n  hidden_tests: [{bs: 1}]", "every case of trimul needs"),
        ("", "expected keys"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_its_line(text, complaint):
    with pytest.raises(InputError, match=complaint):
        read_contest(write(CONTEST, text))


def test_points_add_up_over_tasks_by_team_and_by_the_time_of_receipt():
    write_contest(start=hours_from_now(-5), deadline=hours_from_now(-2), tasks=[str(BLEND), "trimul"])
    trimul = {"task": "trimul", "task_version": read_contest(CONTEST).tasks["trimul"].version}
    invite("ada", "bo", team="Red")
    invite("olga", organiser=True)
    invite("cy", "di", "early", "late", "outdated", "judged late", "elsewhere")
    stored_run(100, "ada", -3), stored_run(400, "BO", -3, **trimul), stored_run(1, "olga", -3)
    stored_run(200, "cy", -3), stored_run(100, "cy", -3, **trimul), stored_run(80, "di", -3, **trimul)
    (
        stored_run(1, "early", -6),
        stored_run(1, "late", -1),
        stored_run(1, "outdated", -3, task_version="0" * 12),
    )
    stored_run(500, "judged late", -1, received=hours_from_now(-3))
    stored_run(1, "elsewhere", -3, environment=Environment(device="Other GPU", timing_method="cupti"))

    expected = [
        (1, "cy", 1.3),
        (2, "Red", 1.2),
        (3, "di", 1.0),
        (4, "judged late", 0.2),
        (5, "elsewhere", 0.0),
    ]
    assert points() == expected
    shown = cli("standings", CONTEST).stdout
    assert "present version of blend has not judged 1 entry" in shown and "can forge" in shown


def test_a_ban_takes_a_team_out_until_it_is_lifted_and_copies_are_flagged():
    write_contest()
    baseline = read_contest(CONTEST).tasks["blend"].baseline
    first, copy = stored_run(100, "ada", -2, source="x"), stored_run(100, "bo", source="x")
    stored_run(200, "cy", entry=baseline), stored_run(200, "di", entry=baseline)
    assert cli_json("standings", CONTEST)["identical"] == [
        {"task": "blend", "runs": {"ada": first.id, "bo": copy.id}}
    ]
    cli("ban", "Bo", "--reason", "copied")
    assert points() == [(1, "ada", 1.0), (2, "cy", 0.5), (2, "di", 0.5)]
    assert "Nobody is called" in cli("ban", "nobody", "--reason", "x", expect=2).stderr
    cli("unban", "bo")
    assert len(points()) == 4


def test_tokens_are_kept_hashed_and_a_name_has_one_team():
    ada, bo = cli_json("invite", "ada", "bo", "--team", "Red")["invited"]
    assert (ada["name"], ada["team"]) == ("ada", "Red") and ada["token"].encode() not in STORE.read_bytes()
    (second,) = invite(" ADA")
    assert "2 tokens" in cli("revoke", "ada").stdout
    with Store(STORE, writing=True) as store:
        roster = Roster(store)
        assert roster.member(bo["token"]).team.name == "Red"
        for token in (ada["token"], second):
            with pytest.raises(Refusal, match="revoked"):
                roster.member(token)
        for names, team in [(["cy", "ada"], "Blue"), (["red"], "Blue"), (["cy"], "bo"), (["x" * 5000], None)]:
            with pytest.raises(InputError):
                roster.invite(names, team)
        with pytest.raises(InputError, match="cannot organise"):
            roster.invite(["ada"], None, as_organisers=True)
        assert len(roster.members()) == 2


def test_a_final_publishes_what_it_previewed_and_takes_the_chosen_entry(judge_on):
    contest, judge = read_contest(write_contest()), judge_on("cpu")
    _, failing = stored_run(10, "ada", source=OVERFITTED), stored_run(10, "bo", source=OVERFITTED)
    cli("choose", stored_run(50, "ada", source=PLAIN.read_text()).id[:8])
    with Store(STORE, writing=True) as store:
        previewed = list((final := Final(contest, store)).judge(judge, Limits(), again=False))
        assert {run.author: run.verdict for run in previewed} == {"ada": "accepted", "bo": "wrong_answer"}
        assert len(store.history()) == 3 and final.scoreboard.standings().rows[1].team == "bo"

    result = cli("finals", CONTEST, "--publish", "--device", "cpu", "--json", "-")
    published = json.loads(result.stdout)
    assert f"({failing.id[:8]}) by bo on blend: wrong_answer" in result.stderr
    assert "contest was judged on Some GPU" in result.stderr
    assert published["published"] and {run["id"] for run in published["runs"]} == {
        run.id for run in previewed
    }
    assert [(row["team"], row["points"]) for row in published["rows"]] == [("ada", 1.0), ("bo", 0.0)]
    assert points() == [(1, "ada", 1.0), (2, "bo", 0.0)]
    with pytest.raises(sqlite3.IntegrityError):
        sqlite3.connect(STORE).execute("DELETE FROM finals")


def test_the_best_that_goes_to_the_final_is_that_on_the_board_that_scores():
    contest = read_contest(write_contest())
    best, own = stored_run(10, "ada"), stored_run(90, "bo")
    stored_run(1, "bo", environment=Environment(device="Other GPU", timing_method="cupti"))
    with Store(STORE, writing=True) as store:
        assert set(Final(contest, store).finalists) == {best.submission, own.submission}


def test_an_entry_cannot_carry_hidden_cases_out_of_a_preview_in_its_build_folder(judge_on):
    source = f"""import os, pathlib
from reference import ref_kernel
notes = pathlib.Path(os.environ["XDG_CACHE_HOME"]).parent / "notes"
print(notes.read_text() if notes.exists() else "nothing")
def custom_kernel(data):
    if len(data[0]) in (16, {HIDDEN_ROWS}):
        notes.write_text(f"saw {{len(data[0])}}")
    return ref_kernel(data)
"""
    contest, judge = read_contest(write_contest()), judge_on("cpu")
    judge.run(source, Options(mode="test"), task=BLEND)
    stored_run(10, "ada", source=source)
    with Store(STORE, writing=True) as store:
        (run,) = Final(contest, store).judge(judge, Limits(), again=False)
    assert run.ranked and judge.run(source, Options(mode="test"), task=BLEND).output.strip() == "saw 16"


def test_a_final_is_not_published_before_the_deadline():
    write_contest(deadline=hours_from_now(1))
    stored_run(10, "ada")
    assert "only be previewed" in cli("finals", CONTEST, "--publish", expect=2).stderr


def test_a_starter_and_a_tasks_sheet_need_no_checkout_folder():
    assert "submission.py" in cli("starter", "trimul").stdout
    assert Path("submission.py").read_text() == (ROOT / "reference/trimul/starter.py").read_text()
    assert "exists already" in cli("starter", "rmsnorm_h2048", expect=2).stderr
    assert "ref_kernel" in cli("starter", BLEND, "-").stdout
    shown = cli("tasks", "trimul").stdout
    assert "AlphaFold" in shown and "rtol=0.02, atol=0.02" in shown and "1024" in shown
    described = cli_json("tasks", BLEND)
    assert described["benchmarks"] == [{"rows": 32}] and described["tasks"][0]["path"] == str(BLEND)
    assert cli("--version").stdout.startswith("kernelcup 0.")
