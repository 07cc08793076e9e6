"""Random histories of a contest, after each step of which every view must agree with a plain model."""

import contextlib
import html
import os
import random
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import pytest

from kernelcup import InputError, Verdict
from kernelcup.client.connection import Server
from kernelcup.contest import service
from kernelcup.contest.reading import read_contest
from kernelcup.model.entry import Entry
from kernelcup.model.submission import Submission, now
from kernelcup.results.rejudging import share_judgement
from kernelcup.results.store import Store
from serving import (
    CONTEST,
    STORE,
    Visitor,
    command,
    command_json,
    hours_from_now,
    invite,
    judged,
    publish_final,
    server_thread,
)
from support import BLEND, write

TASKS = ("one", "two")
TEAM_OF = {"ada": "Red", "BO": "Red", "Red": "Red", "cy": "cy", "di": "di"}
OUTSIDERS = ("olga", "git's user")
START, FREEZE, DEADLINE = -9, -5, -2
STEPS = 36


@dataclass
class Sent:
    task: str
    author: str
    source: str
    hour: float
    run: str
    scores: dict = field(default_factory=dict)
    """The latest judgement on each revision of its task: a score, or None for a failure."""
    is_withdrawn: bool = False


class Model:
    """The rules as the docs give them."""

    def __init__(self):
        self.sent, self.banned, self.chosen = {}, set(), {}
        self.revisions, self.phase = dict.fromkeys(TASKS, 0), "running"
        self.final = self.final_revisions = None

    def may_count(self, sent):
        is_in_time = sent.hour >= START and (self.phase != "ended" or sent.hour <= DEADLINE)
        is_competing = sent.author in TEAM_OF and TEAM_OF[sent.author] not in self.banned
        return is_in_time and is_competing and not sent.is_withdrawn

    def score(self, sent):
        return sent.scores.get(self.revisions[sent.task]) if self.may_count(sent) else None

    def runs(self, live=False):
        """Lists (task, score, team) for every run that counts."""
        if self.final is not None and not live:
            scores = {name: score for name, score in self.final.items() if self.may_count(self.sent[name])}
        else:
            is_frozen = self.phase == "frozen" and not live
            shown = {name: sent for name, sent in self.sent.items() if not is_frozen or sent.hour < FREEZE}
            scores = {name: self.score(sent) for name, sent in shown.items()}
        return sorted((self.sent[n].task, s, TEAM_OF[self.sent[n].author]) for n, s in scores.items() if s)

    def bests(self, live=False):
        return sorted({(task, team): (task, s, team) for task, s, team in self.runs(live)[::-1]}.values())

    def points(self):
        bests, points = self.bests(), {}
        for task, score, team in bests:
            points[team] = points.get(team, 0) + min(s for t, s, _ in bests if t == task) / score
        return {team: round(total, 6) for team, total in points.items()}

    def finalists(self):
        """Of two submissions with one score, the earlier is the better."""
        entries = {}
        best_first = sorted(self.sent.items(), key=lambda item: (self.score(item[1]) or 0, item[1].hour))
        for name, sent in reversed(best_first):
            if self.score(sent):
                key = sent.task, TEAM_OF[sent.author]
                if key not in entries or entries[key] != self.chosen.get(key):
                    entries[key] = name
        return set(entries.values())

    def can_publish(self):
        waiting = [
            s for s in self.sent.values() if self.may_count(s) and self.revisions[s.task] not in s.scores
        ]
        return bool(self.finalists()) and not waiting

    def is_final_out_of_date(self):
        if self.final is None:
            return False
        tasks = {self.sent[name].task for name in self.final}
        has_changed = any(self.revisions[task] != self.final_revisions[task] for task in tasks)
        return has_changed or set(self.final) != self.finalists()


class History:
    """Plays each step on the product and on the model."""

    def __init__(self, seed, store, servers):
        self.servers = servers
        self.chance, self.store, self.model = random.Random(seed), store, Model()
        self.times = {name: hours_from_now(hours) for name, hours in (("start", START), ("freeze", FREEZE))}
        self.deadline = hours_from_now(DEADLINE)
        for task in TASKS:
            shutil.copytree(BLEND, f"tasks/{task}")
        invite("ada", "bo", team="Red"), invite("cy", "di"), invite("olga", organiser=True)
        self.restart()

    def restart(self):
        phase = self.model.phase
        times = {
            "start": self.times["start"],
            "freeze": None if phase == "running" else self.times["freeze"],
            "deadline": self.deadline if phase == "ended" else hours_from_now(5),
        }
        self.servers.close()
        url = self.servers.enter_context(server_thread(tasks=[f"tasks/{task}" for task in TASKS], **times))
        self.site, self.client = map(self.servers.enter_context, (Visitor(url), Server(url)))
        self.contest = read_contest(CONTEST)

    def score(self):
        return None if self.chance.random() < 0.2 else self.chance.uniform(100, 200)

    def some_submission(self):
        return self.chance.choice(list(self.model.sent.items()))

    def submit(self):
        author, task = self.chance.choice([*TEAM_OF, *OUTSIDERS]), self.chance.choice(TASKS)
        source, hour, score = f"# {self.chance.randrange(3)}", self.chance.uniform(-10, -1), self.score()
        entry = Entry(name="entry.py", files={"entry.py": source}, main="entry.py", author=author)
        run = judged(Submission(entry=entry, received=hours_from_now(hour)), self.contest.tasks[task], score)
        self.store.save(run)
        self.model.sent[run.submission] = Sent(
            task, author, source, hour, run.id, {self.model.revisions[task]: score}
        )

    def ban_or_undo(self):
        team = self.chance.choice([*self.model.banned, *self.model.banned, "Red", "cy", "di"])
        command("unban", team) if team in self.model.banned else command("ban", team, "--reason", "why")
        self.model.banned ^= {team}

    def withdraw_or_undo(self):
        _, sent = self.some_submission()
        command("reinstate", sent.run) if sent.is_withdrawn else command(
            "withdraw", sent.run, "--reason", "why"
        )
        sent.is_withdrawn = not sent.is_withdrawn

    def choose_or_undo(self):
        name, sent = self.some_submission()
        key = sent.task, TEAM_OF.get(sent.author)
        if self.model.chosen.get(key) == name:
            command("choose", sent.run, "--undo")
            del self.model.chosen[key]
        elif command("choose", sent.run, expect=0 if self.model.score(sent) else 2).exit_code == 0:
            self.model.chosen[key] = name

    def rejudge(self, task=None):
        """Does what `rejudge --again` does, with verdicts by chance. A `judge_error` is no judgement."""
        task, began = task or self.chance.choice(TASKS), now()
        for first in self.store.to_rejudge(task):
            submission, score = self.store.load(first.id).as_submission(), self.score()
            has_broken = self.chance.random() < 0.05
            verdict = Verdict.JUDGE_ERROR if has_broken else Verdict.WRONG_ANSWER
            run = judged(submission, self.contest.tasks[task], None if has_broken else score, verdict)
            self.store.save(run), share_judgement(self.store, run, began)
            same = (task, first.author, self.model.sent[first.submission].source, False)
            for sent in self.model.sent.values():
                if (sent.task, sent.author, sent.source, sent.is_withdrawn) == same and not has_broken:
                    sent.scores[self.model.revisions[task]] = score

    def change_task(self):
        task = self.chance.choice(TASKS)
        self.model.revisions[task] += 1
        rows = 100 + self.model.revisions[task]
        write(f"tasks/{task}/task.yml", (BLEND / "task.yml").read_text().replace("16", str(rows)))
        self.restart()
        if self.chance.random() < 0.7:
            self.check()
            self.rejudge(task)

    def move_on(self):
        self.model.phase = "frozen" if self.model.phase == "running" else "ended"
        self.restart()

    def final(self):
        scores = {
            name: self.score() for name in sorted(self.model.finalists(), key=list(self.model.sent).index)
        }
        if self.model.phase == "ended" and self.model.can_publish():
            publish_final(lambda submission: scores[submission.id])
            self.model.final, self.model.final_revisions = scores, dict(self.model.revisions)
        else:
            with pytest.raises(InputError):
                publish_final()

    def check(self, with_copies=False):
        model, is_stale = self.model, self.model.is_final_out_of_date()
        served, every_run = self.client.boards(None), self.client.boards(None, every_run=True)
        standings = self.client.standings()
        local = command_json("leaderboard", "--all")
        assert standings.notices == served.notices
        assert runs_on(local["boards"]) == model.runs() and local["boards"] == as_json(every_run.boards)
        assert runs_on(as_json(served.boards)) == model.bests()
        assert {row.team: round(row.points, 6) for row in standings.rows if row.points} == model.points()
        assert ("out of date" in str(served.notices)) == is_stale and local["notices"] == served.notices
        names = [[row.author for row in board.rows] for board in served.boards]
        pages = [self.site.get(f"/tasks/{task}").text for task in TASKS]
        assert tables("board", "".join(pages)) == names
        assert all(("out of date" in page) == is_stale for page in pages)
        if not with_copies:
            return
        Path("copy.db").unlink(missing_ok=True)
        command("export", "runs.jsonl"), command("import", "runs.jsonl", "--store", "copy.db")
        teams = [[row.team for row in standings.rows]] if standings.rows else []
        assert tables("standings", self.site.get("/").text) == teams
        for store in (("--store", STORE), ("--store", "copy.db")):
            assert command_json("leaderboard", *store)["boards"] == as_json(served.boards)
            assert runs_on(command_json("leaderboard", "--live", *store)["boards"]) == model.bests(live=True)
            assert command_json("standings", *store) == as_json(standings)
        archive = command("report", "--html", "-", "--store", "copy.db").stdout
        assert (tables("board", archive), tables("standings", archive)) == (names, teams)
        assert ("out of date" in archive) == is_stale


def as_json(value):
    return msgspec.json.decode(msgspec.json.encode(value))


def runs_on(boards):
    return sorted(
        (board["task"], row["score_us"], row["author"]) for board in boards for row in board["rows"]
    )


def tables(kind, page):
    found = re.findall(rf'<table class="{kind}">(.*?)</table>', page, re.S)
    return [list(map(html.unescape, re.findall("<bdi>(.*?)</bdi>", table))) for table in found]


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNELCUP_HISTORIES", 2))))
def test_every_view_agrees_with_the_rules_after_every_step(seed, monkeypatch):
    # With pages this short, the client must follow cursors.
    for name in ("BEST_ROWS", "EVERY_RUN_ROWS", "FEWEST_ROWS"):
        monkeypatch.setattr(service, name, 2)
    with Store(STORE, writing=True) as store, contextlib.ExitStack() as servers:
        history = History(seed, store, servers)
        for _ in range(16):
            history.submit()
        weights = {
            history.submit: 4,
            history.ban_or_undo: 2,
            history.withdraw_or_undo: 3,
            history.choose_or_undo: 3,
            history.rejudge: 2,
            history.change_task: 0.7,
            history.final: 3,
            history.restart: 0.3,
        }
        for number in range(1, STEPS + 1):
            (step,) = history.chance.choices(list(weights), list(weights.values()))
            history.move_on() if number in (STEPS // 4, STEPS // 2) else step()
            history.check(with_copies=number % 6 == 0)
