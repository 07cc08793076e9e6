"""Servers on loopback for the tests: as a process of its own, or in a thread with the tests' warm judge."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import Future
from datetime import datetime, timedelta, timezone
from pathlib import Path

import httpx
import msgspec
import psutil
import uvicorn
from click.testing import CliRunner

from kernelcup.cli.main import kernelcup
from kernelcup.contest.finals import Final
from kernelcup.contest.reading import read_contest
from kernelcup.contest.roster import Roster
from kernelcup.contest.service import Service
from kernelcup.formats.catalog import find_task
from kernelcup.model.options import Limits
from kernelcup.model.python import tomllib
from kernelcup.model.run import Verdict
from kernelcup.model.submission import now
from kernelcup.results.store import Store
from kernelcup.server import hosting
from kernelcup.server.app import make_app
from kernelcup.sweep.pool import Capacity
from support import BLEND, PLAIN, ROOT, RUNNER, make_run, wait_until, write

STORE = Path("kernelcup.db")
CONTEST = Path("contest.yml")
HIDDEN_ROWS = 4099
BLEND_VERSION = find_task(BLEND).version
OVERFITTED = """from reference import ref_kernel
def custom_kernel(data):
    print(len(data[0]))
    return ref_kernel(data) * (len(data[0]) < 100)
"""
RIGHT = PLAIN.read_text()
WRONG = "def custom_kernel(data):\n    print('our secret')\n    return data[0]\n"
# The command line on a system without Linux's modules, which has only what the client's package lists.
LAPTOP = """
import runpy, sys
sys.argv, absent = sys.argv[2:], sys.argv[1].split()
sys.modules.update(dict.fromkeys(absent))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
IMPORT_NAMES = {"cuda-bindings": "cuda", "nvidia-ml-py": "pynvml"}
# Starts the command once for each line of input, and spares it the imports.
FORKING = """
import os, sys
import kernelcup.cli.organising, kernelcup.server.hosting
from kernelcup.cli.main import main
while sys.stdin.readline():
    os.wait() if os.fork() else main()
"""


def hours_from_now(hours):
    return (datetime.now(timezone.utc) + timedelta(hours=hours)).isoformat()


def write_contest(**settings):
    task = {"task": str(BLEND), "hidden_tests": [{"rows": HIDDEN_ROWS}], "hidden_benchmarks": [{"rows": 48}]}
    return write(CONTEST, json.dumps({"name": "Winter cup", "tasks": [task]} | settings))


def stored_run(score_us, author, hours=-1, **fields):
    """A run that counts for the contest's task, received that many hours from now."""
    fields = {"task_version": BLEND_VERSION, "created": hours_from_now(hours)} | fields
    run = make_run(score_us, author, **{"source": f"# {author} {score_us}\n"} | fields)
    with Store(STORE, writing=True) as store:
        store.save(run)
    return run


def invite(*names, team=None, organiser=False):
    with Store(STORE, writing=True) as store:
        return [invitation.token for invitation in Roster(store).invite(list(names), team, organiser)]


class Visitor(httpx.Client):
    def __init__(self, url, token=None):
        headers = {"Authorization": f"Bearer {token}", "X-Popcorn-Cli-Id": token} if token else {}
        super().__init__(base_url=url, headers=headers, timeout=60, verify=False)

    def read(self, path):
        return self.get(path).raise_for_status().json()

    def order(self, source, mode="leaderboard", **entry):
        entry = {"name": "entry.py", "files": {"entry.py": source}, "main": "entry.py"} | entry
        order = {"task": "blend", "entry": entry, "choices": {"mode": mode}}
        return self.post("/api/submissions", content=msgspec.json.encode(order))

    def sign_in(self, token):
        assert self.post("/sign-in", data={"token": token}).is_redirect

    def verdict(self, number):
        return wait_until(lambda: (status := self.read(f"/api/submissions/{number}"))["run"] and status)


def lacked_by_the_client(*extras):
    """The modules of a judge's libraries that the client's package does not bring, with these extras."""

    def libraries(path, extras=()):
        project = tomllib.loads(path.read_text())["project"]
        lists = [project["dependencies"], *map(project["optional-dependencies"].get, extras)]
        return {line.partition(">")[0].partition(";")[0] for listed in lists for line in listed}

    judges_own = libraries(ROOT / "pyproject.toml") - libraries(ROOT / "client/pyproject.toml", extras)
    return [*(IMPORT_NAMES.get(name, name) for name in judges_own), "fastapi"]


def laptop(*words, token="", expect=0):
    absent = [*lacked_by_the_client(), "fcntl", "resource", "termios"]
    command = [sys.executable, "-c", LAPTOP, " ".join(absent), ROOT / "runner.py", *map(str, words)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"KERNELCUP_TOKEN": token}
    )
    assert result.returncode == expect, result.stdout + result.stderr
    return result


def command(*words, expect=0):
    """The command line in this process, for the tests that call it too often to start one each time."""
    result = CliRunner().invoke(kernelcup, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result


def command_json(*words):
    return json.loads(command(*words, "--json", "-").stdout)


class ScriptedJudge:
    """Gives each entry the score that a function of its submission says, and fails it for None."""

    capacity = Capacity(["Some GPU"], on_gpu=True, device_count=1, width=1)

    def __init__(self, score_of=lambda submission: 100.0):
        self._score_of = score_of

    def submit(self, submission, options, task):
        future = Future()
        future.set_result(judged(submission, task, self._score_of(submission)))
        return future


def judged(submission, task, score_us, verdict=Verdict.WRONG_ANSWER):
    failure = {} if score_us else {"verdict": verdict, "ranked": False, "benchmarks": ()}
    known = {"submission": submission.id, "received": submission.received, "entry": submission.entry}
    fields = {"task": task.name, "task_version": task.version, "created": now(), **known, **failure}
    return make_run(score_us, submission.entry.author, **fields)


def publish_final(score_of=lambda submission: 100.0):
    with Store(STORE, writing=True) as store:
        final = Final(read_contest(CONTEST), store)
        final.publish(list(final.judge(ScriptedJudge(score_of), Limits(), again=True)))


def sign_in(page, url, token):
    if url:
        page.goto(f"{url}/sign-in")
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_load_state()


def send(page, source, name="mine.py"):
    content = source if isinstance(source, bytes) else source.encode()
    page.locator("[type=file]").set_input_files({"name": name, "mimeType": "text/plain", "buffer": content})
    page.get_by_role("button", name="Send").click()


def teams(visitor):
    return [row["team"] for row in visitor.read("/api/standings")["rows"]]


@contextlib.contextmanager
def server_process(contest, *words, **variables):
    command = [*RUNNER, "serve", contest, "--port", "0", "--device", "cpu", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | variables) as process:
        try:
            yield process, _announced_url(process)
        finally:
            process.terminate()


@contextlib.contextmanager
def restarts(contest):
    """Yields a function that starts a server's process, once the one before it has ended."""
    command = [sys.executable, "-c", FORKING, "serve", contest, "--port", "0", "--device", "cpu"]
    settings = {"env": os.environ | {"PYTHONPATH": str(ROOT / "harness")}, "text": True}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **settings) as parent:
        servers = psutil.Process(parent.pid).children

        def restart():
            print(file=parent.stdin, flush=True)
            url = _announced_url(parent)
            return servers()[0], url

        try:
            yield restart
        finally:
            for server in servers():
                server.terminate()


def _announced_url(process):
    url = next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line)))
    with Visitor(url) as visitor:
        visitor.read("/health")
    return url


@contextlib.contextmanager
def server_thread(judge=None, judging=True, **settings):
    """Without a judge, or without `judging`, submissions are queued and stay so."""
    contest = read_contest(write_contest(**settings))
    with Store(STORE, writing=True) as store, hosting.listen("127.0.0.1", 0) as listener:
        store.read_beside_writes()
        service = Service(contest, store, judge or ScriptedJudge(), Limits())
        server = uvicorn.Server(uvicorn.Config(make_app(service), log_level="warning"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        with contextlib.ExitStack() as stack:
            if judge and judging:
                service.dispatcher.start()
                stack.callback(service.dispatcher.close)
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            yield hosting.address_of(listener)
