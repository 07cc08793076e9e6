"""The store, and the commands that read it."""

import csv
import io
import json
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from kernelcup import Verdict
from kernelcup.cli.boards import show_standing
from kernelcup.model.run import Environment
from kernelcup.report.terminal import Terminal
from kernelcup.results import schema
from kernelcup.results.store import Store
from support import BLEND, PLAIN, ROOT, RUNNER, cli, cli_json, make_run, write

STORE = Path("kernelcup.db")
HOSTILE = "=cmd|'x'!A1 [bold]<b>|\x1b[2J\n[link](http://a)"
WRITER = """
import pathlib, sys
from support import make_run
from kernelcup.results.store import Store
with Store(pathlib.Path("kernelcup.db"), writing=True) as store:
    while True:
        store.save(run := make_run())
        print(run.id, flush=True)
"""


def fill(*runs, path=STORE):
    with Store(path, writing=True) as opened:
        opened.save(*runs)
    return runs


def rows(*words):
    return [
        [(row["rank"], row["author"]) for row in board["rows"]]
        for board in cli_json("leaderboard", *words)["boards"]
    ]


def test_the_board_that_was_judged_last_comes_first():
    first, later = make_run(), make_run(author="bo", created="2026-01-02T00:00:00+00:00")
    again = make_run(task_version="2" * 12, created="2026-01-03T00:00:00+00:00", submission=first.submission)
    fill(first, later, again)
    assert rows() == [[(1, "ada")], [(1, "ada"), (1, "bo")]]


def test_a_board_has_each_authors_best_and_close_scores_share_a_rank():
    rejected = make_run(None, "eve", verdict=Verdict.WRONG_ANSWER, ranked=False)
    fill(make_run(100, "ada"), make_run(100.4, "bo"), make_run(100.8, "cy"), make_run(300, "ada"), rejected)
    fill(make_run(110, "di"), make_run(118, "ed", uncertainty_us=9.0))

    assert rows() == [[(1, "ada"), (1, "bo"), (3, "cy"), (4, "di"), (4, "ed")]]
    assert rows("--all")[0][-1] == (6, "ada")
    assert rows("--top", "1", "--task", "BLEND") == [[(1, "ada")]]
    assert "+10.0%" in cli("leaderboard").stdout
    assert "Did you mean 'blend'?" in cli("leaderboard", "--task", "blnd").stdout


@pytest.mark.parametrize(
    ("score_us", "place"),
    [
        (100.4, "rank 1 of 2, 0.4% behind the leader but within the noise."),
        (110, "rank 2 of 2, 10.0% behind the leader."),
    ],
)
def test_an_author_is_told_why_a_slower_score_shares_the_lead(score_us, place, capsys):
    run = make_run(score_us, "bo")
    fill(make_run(100, "ada"), run)
    with Store(STORE) as store:
        show_standing(Terminal(), run, store)
    assert f"bo holds {place}" in capsys.readouterr().out


def test_scores_of_a_few_microseconds_are_not_ranked_by_one_tick_of_the_timer():
    scores_us = {"ada": 4.95, "bo": 5.02, "cy": 5.1}
    fill(*(make_run(score_us, author, uncertainty_us=0.02) for author, score_us in scores_us.items()))
    assert rows() == [[(1, "ada"), (1, "bo"), (3, "cy")]]


def test_versions_devices_and_timers_are_never_ranked_together():
    fill(
        make_run(),
        make_run(task_version="2" * 12),
        make_run(environment=Environment(device="Other GPU", timing_method="cupti")),
        make_run(environment=Environment(device="Some GPU", timing_method="events")),
    )
    assert rows() == [[(1, "ada")]] * 4


def test_a_withdrawn_run_leaves_its_board_and_stays_in_the_history():
    best, _ = fill(make_run(50), make_run(100))
    cli("withdraw", best.id[:8], "--reason", "copied")
    assert cli_json("leaderboard")["boards"][0]["rows"][0]["score_us"] == 100
    assert "copied" in cli("show", best.id).stdout and "withdrawn" in cli("history").stdout
    assert "already withdrawn" in cli("withdraw", best.id, "--reason", "again", expect=2).stderr
    assert "no run whose id begins" in cli("show", "zz", expect=2).stderr


def test_a_reinstated_run_returns_and_can_be_withdrawn_again():
    best, _ = fill(make_run(50, "bo"), make_run(100))
    assert "is not withdrawn" in cli("reinstate", best.id, expect=2).stderr
    cli("withdraw", best.id, "--reason", "copied")
    cli("export", "runs.jsonl")
    cli("reinstate", best.id[:8])
    cli("import", "runs.jsonl")
    assert rows() == [[(1, "bo"), (2, "ada")]]
    cli("withdraw", best.id, "--reason", "copied after all")
    assert rows() == [[(1, "ada")]] and "after all" in cli("show", best.id).stdout


def test_spellings_of_one_name_share_a_row_and_a_long_name_is_cut():
    spellings = ["ada", " ada", "Ada", "Zo\xeb", "Zoe\u0308", "x" * 5000]
    fill(*(make_run(100 * number, author) for number, author in enumerate(spellings, 1)))
    assert rows() == [[(1, "ada"), (2, "Zo\xeb"), (3, "x" * 5000)]]
    assert len(cli_json("history", "--author", "ZOE\u0308")["runs"]) == 2
    for words in (["leaderboard"], ["leaderboard", "--markdown", "-"], ["history"]):
        assert max(map(len, cli(*words).stdout.splitlines())) < 200


@pytest.mark.parametrize("words", [["leaderboard"], ["leaderboard", "--markdown", "-"]])
def test_a_board_says_whether_its_timer_can_be_forged(words):
    fill(make_run(), make_run(task="other", environment=Environment(device="CPU", timing_method="clock")))
    assert "can forge" in cli(*words, "--task", "blend").stdout
    assert "can forge" not in cli(*words, "--task", "other").stdout


def test_a_gpu_that_cannot_replay_has_a_board_of_its_own_that_names_the_cause():
    (case,) = make_run().benchmarks
    unreplayed = replace(case, not_replayed="CUPTI was not found.")
    fill(
        make_run(environment=Environment(device="Some GPU", timing_method="replay")),
        make_run(environment=Environment(device="Some GPU", timing_method="clock"), benchmarks=(unreplayed,)),
        make_run(environment=Environment(device="CPU", timing_method="clock")),
    )
    causes = [board["not_replayed"] for board in cli_json("leaderboard")["boards"]]
    assert Counter(causes) == {None: 2, "CUPTI was not found.": 1}
    for words in (["leaderboard"], ["leaderboard", "--markdown", "-"], ["report", "--html", "-"]):
        assert cli(*words).stdout.count("CUPTI was not found.") == 1


def test_a_diff_folds_unchanged_lines_and_shows_the_change_in_time():
    lines = [f"line {number}" for number in range(30)]
    old, new = fill(
        make_run(100, source="\n".join(lines)),
        make_run(50, source="\n".join(lines).replace("line 12", "twelve")),
    )
    shown = cli("diff", old.id, new.id).stdout
    assert "9 unchanged lines" in shown and "14 unchanged lines" in shown and "line 20" not in shown
    assert "- line 12" in shown and "+ twelve" in shown and "faster" in shown and "0.500" in shown


def test_names_stay_text_in_every_format():
    (run,) = fill(make_run(author=HOSTILE, name=HOSTILE, source=HOSTILE, message=HOSTILE))
    for words in (["leaderboard"], ["history"], ["show", run.id]):
        shown = cli(*words).stdout
        assert "[bold]" in shown and "\x1b" not in shown
    (row,) = csv.DictReader(io.StringIO(cli("leaderboard", "--csv", "-").stdout))
    assert row["author"].startswith("'=cmd") and row["score_us"] == "100.0"
    last_line = cli("leaderboard", "--markdown", "-").stdout.splitlines()[-1]
    assert r"\<b\>\|" in last_line and r"\[link\](http\://a)" in last_line
    assert cli_json("leaderboard")["boards"][0]["rows"][0]["author"] == HOSTILE


def test_export_and_import_move_runs_whole_and_once():
    kept, withdrawn = fill(make_run(100, source="größe = 1\n"), make_run(50, "bo"))
    cli("withdraw", withdrawn.id, "--reason", "copied")
    cli("export", "runs.jsonl")
    cli("show", kept.id, "--json", "one.json")

    assert "Imported 1 run;" in cli("import", "one.json", "--store", "other.db").stdout
    assert "Imported 1 run; 1 were there" in cli("--store", "other.db", "import", "runs.jsonl").stdout
    assert rows("--store", "other.db") == [[(1, "ada")]]
    with Store(Path("other.db")) as other:
        assert other.load(kept.id) == kept
    assert "is a database" in cli("export", "other.db", expect=2).stderr


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"format": 99}, "newer kernelcup"),
        ({"score_us": -1}, "not a positive"),
        ({"verdict": "fine"}, "verdict"),
    ],
)
def test_one_bad_line_imports_nothing(change, complaint):
    fill(make_run(), make_run())
    good, bad = cli("export").stdout.splitlines()
    write("runs.jsonl", f"{good}\n{json.dumps(json.loads(bad) | change)}\n")
    error = cli("import", "runs.jsonl", "--store", "other.db", expect=2).stderr
    assert "runs.jsonl:2" in error and complaint in error
    assert rows("--store", "other.db") == []


def test_writers_that_are_killed_together_lose_nothing_that_they_reported():
    settings = {"PYTHONPATH": f"{ROOT / 'harness'}:{ROOT / 'tests'}:{':'.join(sys.path)}"}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER], stdout=-1, text=True, env=settings) for _ in range(3)
    ]
    reported = []
    for writer in writers:
        reported += [writer.stdout.readline().strip() for _ in range(10)]
        writer.send_signal(signal.SIGKILL)
        reported += writer.communicate()[0].split()
    with Store(STORE) as opened:
        assert all(opened.load(run_id).id == run_id for run_id in reported) and len(reported) >= 30


def run_sql(statement):
    database = sqlite3.connect(STORE)
    try:
        database.executescript(statement)
    finally:
        database.close()


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda whole: write(STORE, b"not a database at all"), "is damaged"),
        (lambda whole: write(STORE, whole[: len(whole) // 2]), "is damaged"),
        (lambda whole: write(STORE, whole[:8192] + b"\xff" * 4096 + whole[12288:]), "is damaged"),
        (lambda whole: run_sql("PRAGMA user_version = 99"), "newer kernelcup"),
        (lambda whole: run_sql("PRAGMA application_id = 0"), "another program's"),
    ],
)
def test_a_store_that_cannot_be_trusted_is_refused_and_left_untouched(spoil, complaint):
    fill(make_run())
    spoil(STORE.read_bytes())
    before = STORE.read_bytes()
    for words in (["leaderboard"], ["--task", BLEND, "--sub", PLAIN, "--device", "cpu"]):
        error = cli(*words, expect=2).stderr
        assert "kernelcup.db" in error and complaint in error
    assert STORE.read_bytes() == before


def test_a_run_that_cannot_be_saved_is_still_shown():
    fill(make_run())
    run_sql("CREATE TRIGGER full BEFORE INSERT ON runs BEGIN SELECT * FROM no_room; END")
    result = cli("--task", BLEND, "--sub", PLAIN, "--device", "cpu", "--json", "run.json", expect=2)
    assert "not saved" in result.stderr and "Saved as" not in result.stdout
    assert json.loads(Path("run.json").read_text())["verdict"] == "accepted"


def test_stored_runs_cannot_be_changed():
    fill(make_run())
    for statement in ("UPDATE runs SET score_us = 1", "DELETE FROM details"):
        with pytest.raises(sqlite3.IntegrityError, match="immutable"):
            run_sql(statement)


def test_a_later_format_migrates_a_store_and_keeps_its_runs(monkeypatch):
    (run,) = fill(make_run())
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ["CREATE TABLE later (name TEXT)"]])
    with Store(STORE, writing=True) as migrated:
        assert migrated.load(run.id) == run
    run_sql("SELECT * FROM later")


@pytest.mark.parametrize("words", [["export", "out"], ["report", "--html", "out"]])
def test_an_output_that_cannot_be_finished_leaves_the_old_file(words):
    fill(*(make_run(source=f"# {number}" * 100) for number in range(20)))
    write("out", "the old one")
    result = subprocess.run(["prlimit", "--fsize=4000", *RUNNER, *words], capture_output=True, text=True)
    assert result.returncode == 2 and "out cannot be written" in result.stderr
    assert Path("out").read_text() == "the old one" and len(list(Path().iterdir())) == 2


def test_reading_creates_no_store():
    assert cli_json("leaderboard")["boards"] == [] and not STORE.exists()
