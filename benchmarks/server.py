"""A server's figures.

python benchmarks/server.py load [RUNS]           200 clients poll and 50 upload, with RUNS in the store
python benchmarks/server.py verdict TASK ENTRY    a whole `--server` command, on a warm server
"""

import contextlib
import http.client
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from kernelcup import Judge, Run
from kernelcup.contest.messages import Upload
from kernelcup.contest.roster import Roster
from kernelcup.formats.entries import read_entry
from kernelcup.results.store import Store

ROOT = Path(__file__).parents[1]
RUNNER = [sys.executable, str(ROOT / "runner.py")]
TINY_TASK, TINY_ENTRY = ROOT / "tests/fixtures/blend", ROOT / "tests/verdicts/accept/plain.py"
CLIENTS, UPLOADERS, EARLIER_TEAMS = 200, 50, 1000
POLL_S, BURST_S, BURSTS = 1.0, 10.0, 3
VERDICTS = 5


@contextlib.contextmanager
def serving(store: Path, *words: str | Path) -> Iterator[str]:
    command = [*RUNNER, "serve", *words, "--port", "0", "--store", store]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            if not (address := re.search(r"http://(\S+)", server.stdout.readline())):
                sys.exit(f"This did not start: {' '.join(map(str, command))}")
            yield address[1]
        finally:
            server.terminate()


class Client:
    """http.client, since the load shares the server's cores."""

    def __init__(self, address: str, token: str) -> None:
        self._connection = http.client.HTTPConnection(address)
        self._headers = {"Authorization": f"Bearer {token}"}

    def ask(self, path: str, body: bytes | None = None) -> bytes:
        self._connection.request("POST" if body else "GET", path, body, self._headers)
        response = self._connection.getresponse()
        content = response.read()
        assert response.status == 200, content
        return content


def earlier_run(real: Run, number: int) -> Run:
    return replace(
        real,
        id=(name := random.randbytes(8).hex()),
        submission=name,
        received=f"2026-01-01T00:00:00.{number:06}+00:00",
        author=f"team{random.randrange(EARLIER_TEAMS)}",
        score_us=real.score_us * random.lognormvariate(3, 0.5),
        entry=replace(real.entry, files={"entry.py": f"# {number}\n"}),
    )


def load(folder: Path, runs: int) -> None:
    random.seed(0)
    with Judge(TINY_TASK, device="cpu") as judge:
        real = judge.run(TINY_ENTRY)
    with Store(folder / "runs.db", writing=True) as store:
        store.save(*(earlier_run(real, number) for number in range(runs)))
        invited = Roster(store).invite([f"team{number}" for number in range(CLIENTS)], None)
    (folder / "contest.yml").write_text(json.dumps({"tasks": [str(TINY_TASK)]}))
    order = msgspec.json.encode(Upload(entry=read_entry(TINY_ENTRY), task="blend"))
    answers_ms, failures = defaultdict(list), []
    threading.excepthook = failures.append

    def timed(client: Client, path: str, due: float, body: bytes | None = None) -> None:
        """From when it was due, so that a slow answer cannot hide the requests that it delays."""
        time.sleep(max(0, due - time.monotonic()))
        client.ask(path, body)
        answers_ms["upload" if body else path].append(1000 * (time.monotonic() - due))

    def poll(client: Client, number: int) -> None:
        paths = ["/api/submissions?limit=1", "/api/boards", "/api/standings", "/", "/tasks/blend"]
        for turn in range(int(BURSTS * BURST_S / POLL_S)):
            timed(client, paths[(number + turn) % len(paths)], start + (turn + number / CLIENTS) * POLL_S)

    def upload(client: Client, number: int) -> None:
        for burst in range(BURSTS):
            timed(client, "/api/submissions", start + 1 + burst * BURST_S, order)

    with serving(folder / "runs.db", folder / "contest.yml", "--device", "cpu") as address:
        first = Client(address, invited[0].token)
        first.ask("/api/submissions", order)
        while not json.loads(first.ask("/api/submissions/1"))["run"]:
            time.sleep(POLL_S)
        start = time.monotonic() + 1
        threads = [
            threading.Thread(target=work, args=(Client(address, invited[number].token), number))
            for work, count in ((poll, CLIENTS), (upload, UPLOADERS))
            for number in range(count)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    with Store(folder / "runs.db") as store:
        judged = len(store.history()) - runs - 1
    print(f"{runs:,} earlier runs; {judged} judged under the load; {len(failures)} clients failed")
    print(f"{'':26}{'answers':>8}{'median':>10}{'95%':>10}{'slowest':>10}")
    everything = [time_ms for times_ms in answers_ms.values() for time_ms in times_ms]
    for name, times_ms in [*sorted(answers_ms.items()), ("all", everything)]:
        figures = statistics.median(times_ms), statistics.quantiles(times_ms, n=20)[-1], max(times_ms)
        print(f"{name:26}{len(times_ms):8}" + "".join(f"{figure:7.0f} ms" for figure in figures))


def verdict(folder: Path, task: str, entry: str) -> None:
    with Store(folder / "runs.db", writing=True) as store:
        (invitation,) = Roster(store).invite(["someone"], None)
    with serving(folder / "runs.db", "--allow-weak-sandbox") as address:
        command = [*RUNNER, "--server", address, "--task", task, "--sub", entry, "--json", "-"]
        variables, durations_s = os.environ | {"KERNELCUP_TOKEN": invitation.token}, []
        for _ in range(1 + VERDICTS):
            started = time.monotonic()
            result = subprocess.run(command, capture_output=True, text=True, env=variables, check=False)
            durations_s.append(time.monotonic() - started)
            if result.returncode or not (run := json.loads(result.stdout))["ranked"]:
                sys.exit(result.stderr)
    first_s, *warm_s = durations_s
    unconfined = ", ".join(run["environment"]["missing_protections"]) or "nothing"
    print(
        f"{run['name']} on {run['environment']['device']}: {run['score_us']:.2f} µs; unconfined: {unconfined}"
    )
    spread = f"{min(warm_s):.2f} to {max(warm_s):.2f}"
    print(f"first {first_s:.1f} s; warm {statistics.median(warm_s):.2f} s ({spread})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        match sys.argv[1:]:
            case ["load", *runs]:
                load(Path(name), int(runs[0]) if runs else 0)
            case ["verdict", task, entry]:
                verdict(Path(name), task, entry)
            case _:
                sys.exit(__doc__)
