"""What each released format stored still opens whole.

The fixtures were written by the commands of 816d51a (format 1), 5dafac9 (2) and d9fab6b (3). Each store has
accepted and rejected runs, a sweep, a rejudge after its task changed, and a withdrawal of bo's rejudged run.
The run on "Some GPU" is a CPU's run that was given a GPU's fields, and was imported by the same release.
"""

import json
import shutil
import sqlite3

import pytest

from kernelcup.contest.roster import Roster
from kernelcup.model.submission import Submission
from kernelcup.results import schema
from kernelcup.results.store import Store
from serving import STORE
from support import BLEND, ROOT, cli, cli_json, write

FIXTURES = ROOT / "tests/fixtures"


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def contains(new, old):
    """Later releases may add keys."""
    if isinstance(old, dict):
        return all(key in new and contains(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


def in_one_order(leaderboard):
    return sorted(leaderboard["boards"], key=lambda board: (board["task_version"], board["device"]))


def with_retired_readings_moved(run):
    allowance_us = run["environment"].pop("allowance_us")
    ceilings_us = [case.pop("ceiling_samples_us") for case in run["benchmarks"]]
    assert not any(case.pop("ceiling_samples_us") for case in run["tests"])
    is_read = allowance_us or any(ceilings_us)
    return run | {
        "retired": {"allowance_us": allowance_us, "ceiling_samples_us": ceilings_us} if is_read else {}
    }


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_store_its_export_and_its_json_open_whole(number):
    folder = FIXTURES / f"format_{number}"
    original = write(STORE, (folder / "store.sqlite").read_bytes()).read_bytes()
    exported = [with_retired_readings_moved(run) for run in lines((folder / "runs.jsonl").read_text())]
    boards = in_one_order(json.loads((folder / "board.json").read_text()))

    def is_whole(*words):
        runs, shown = (
            lines(cli("export", *words).stdout),
            in_one_order(cli_json("leaderboard", "--ignore-contest", *words)),
        )
        return contains(runs, exported) and contains(shown, boards)

    assert is_whole() and STORE.read_bytes() == original
    written = [folder / name for name in ("run.json", "sweep.json", "runs.jsonl")]
    assert "Imported 0 runs" in cli("import", *written).stdout
    assert is_whole() and STORE.read_bytes() != original
    assert f"Imported {len(exported)} runs; 3 were" in cli("import", *written, "--store", "other.db").stdout
    assert is_whole("--store", "other.db")
    with pytest.raises(sqlite3.IntegrityError, match="immutable"):
        sqlite3.connect(STORE).execute("UPDATE details SET document = ''")


def test_the_feedback_on_a_stored_run_leaves_out_the_command_that_repeats_it():
    with Store(write(STORE, (FIXTURES / "format_3/store.sqlite").read_bytes())) as store:
        run = store.load("373a4b7726c0a5bf")
    assert "To replay it:" in run.message
    assert "has shape" in run.feedback and "--seed" not in run.feedback


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_released_migration_never_changes(number, monkeypatch):
    def tables(path):
        rows = sqlite3.connect(path).execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")
        return {"".join(sql.split()) for (sql,) in rows}

    monkeypatch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:number])
    Store(STORE, writing=True).close()
    assert tables(STORE) == tables(shutil.copy(FIXTURES / f"format_{number}/store.sqlite", "released.db"))


@pytest.mark.parametrize("is_imported", [False, True])
def test_the_entries_of_release_0_1_keep_their_causes_withdrawals_and_places_in_a_sweep(is_imported):
    if is_imported:
        cli("import", FIXTURES / "format_1/runs.jsonl")
    else:
        shutil.copy(FIXTURES / "format_1/store.sqlite", STORE)
    with Store(STORE) as store:
        runs = {run.name: store.load(run.id) for run in store.history()}
        assert "bo" not in {run.author for run in store.to_rejudge("blend")}
        assert {"ada", "cy"} <= {run.author for run in store.to_rejudge("blend")}
        line = Submission(entry=runs["line.py"].as_submission().entry, metadata={"step": 7})
        assert store.runs_like(line, "blend")[0].id == runs["line.py"].id
    assert {name: run.cause for name, run in runs.items()} == {
        "plain.py": None,
        "copy.py": None,
        "wrong_shape.py": "wrong_shape",
        "line.py": "unrecorded",
        "binary.py": "unrecorded",
    }
    assert runs["line.py"].headline == "ZeroDivisionError: division by zero"


def test_a_contest_keeps_its_tokens_bans_choices_and_final():
    folder = FIXTURES / "format_3"
    shutil.copy(folder / "store.sqlite", STORE), shutil.copytree(BLEND, "tasks/blend")
    write("tasks/blend/task.yml", (BLEND / "task.yml").read_text().replace("16", "17"))
    write("contest.yml", (folder / "contest.yml").read_text())
    released = json.loads((folder / "standings.json").read_text())
    assert contains(cli_json("standings", "contest.yml")["rows"], released["rows"])
    del released["identical"]
    assert contains(cli_json("standings"), released | {"notices": []})
    (invited,) = json.loads((folder / "invited.json").read_text())["invited"]
    with Store(STORE, writing=True) as store:
        assert Roster(store).member(invited["token"]).team.name == "Red" and len(store.chosen()) == 1


def test_a_finalist_who_was_never_invited_keeps_the_published_place():
    folder = FIXTURES / "format_3"
    with sqlite3.connect(shutil.copy(folder / "store.sqlite", STORE)) as database:
        for table, column in (("tokens", "member"), ("members", "key"), ("teams", "key")):
            database.execute(f"DELETE FROM {table} WHERE {column} = 'di'")
    database.close()
    standings = cli_json("standings")
    assert contains(standings["rows"], json.loads((folder / "standings.json").read_text())["rows"])
    assert not standings["notices"]
