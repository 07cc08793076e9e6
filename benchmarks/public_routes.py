"""How quickly each public route answers 50 callers at once, with 100,000 runs in the store.

python benchmarks/public_routes.py [RUNS]

A new record is stored before every burst, so none finds its answer ready. The contest is over, which opens
the runs too, and each caller asks for another. The exit code is 1 if an answer took over 300 ms.
The last column is the server's processor time for one burst, which other work on the machine hardly moves.
"""

import asyncio
import itertools
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from msgspec.structs import replace

from kernelcup import Judge, Run
from kernelcup.contest.roster import Roster
from kernelcup.model.submission import new_id, now
from kernelcup.results.store import Store

ROOT = Path(__file__).parents[1]
RUNNER = [sys.executable, str(ROOT / "runner.py")]
TASK, ENTRY = ROOT / "tests/fixtures/blend", ROOT / "tests/verdicts/accept/plain.py"
SOURCE = (ROOT / "submissions/trimul/three_pass.py").read_text()
TEAMS, CALLERS, BURSTS, TARGET_MS = 1000, 50, 5, 300


def variation(real: Run, number: int, source: str = "") -> Run:
    return replace(
        real,
        id=new_id(),
        submission=new_id(),
        received=f"2026-01-01T00:00:00.{number:06}+00:00",
        author=f"team{random.randrange(TEAMS)}",
        score_us=real.score_us * random.lognormvariate(3, 0.5),
        entry=replace(real.entry, files={"entry.py": f"{source}# {number}\n"}),
    )


async def get(port: int, path: str) -> tuple[float, bytes]:
    """Uses a bare socket, since the callers share the server's cores."""
    started = time.monotonic()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n".encode())
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert head.startswith(b"HTTP/1.1 200"), (path, head, body)
    return 1000 * (time.monotonic() - started), body


async def measure(server: psutil.Process, port: int, store: Store, real: Run, opened: list[Run]) -> float:
    cursors = [""]
    while len(cursors) <= CALLERS and (
        more := json.loads((await get(port, f"/api/boards?all=1&after={cursors[-1]}"))[1])["next"]
    ):
        cursors += more
    same = ["/", "/tasks/blend", "/api/boards", "/api/boards?all=1", "/api/standings", "/api/tasks"]
    same += ["/api/contest", "/leaderboards", "/starters/blend", "/health", "/openapi.json"]
    routes = {path: [path] * CALLERS for path in same} | {
        "/tasks/blend?page=N": [f"/tasks/blend?page={1 + number % 10}" for number in range(CALLERS)],
        "/api/boards?all=1&after=…": [f"/api/boards?all=1&after={cursor}" for cursor in cursors[-CALLERS:]],
        "/api/runs/ID": [f"/api/runs/{run.id}" for run in opened],
        "/runs/ID": [f"/runs/{run.id}" for run in opened],
    }
    print(f"{'':28}{'median':>10}{'slowest':>10}{'size':>10}{'CPU/burst':>11}")
    slowest_ms, factors = 0.0, (0.99**step for step in itertools.count())
    for name, paths in routes.items():
        answers, began_s = [], sum(server.cpu_times()[:2])
        for _ in range(BURSTS):
            record_us = real.score_us * next(factors)
            store.save(replace(variation(real, 999_999), score_us=record_us, created=now()))
            answers += await asyncio.gather(*(get(port, path) for path in paths))
        times_ms = [time_ms for time_ms, _ in answers]
        slowest_ms = max(slowest_ms, *times_ms)
        size_kb = max(len(body) for _, body in answers) / 1000
        cpu_ms = 1000 * (sum(server.cpu_times()[:2]) - began_s) / BURSTS
        median_ms = statistics.median(times_ms)
        print(f"{name:28}{median_ms:7.0f} ms{max(times_ms):7.0f} ms{size_kb:7.0f} kB{cpu_ms:8.0f} ms")
    return slowest_ms


def main(folder: Path, count: int) -> int:
    random.seed(0)
    with Judge(TASK, device="cpu") as judge:
        real = judge.run(ENTRY)
    path, contest = folder / "runs.db", folder / "contest.yml"
    contest.write_text(json.dumps({"tasks": [str(TASK)], "deadline": "2026-01-02"}))
    opened = [variation(real, number, SOURCE) for number in range(CALLERS)]
    with Store(path, writing=True) as store:
        store.save(*(variation(real, number) for number in range(count - CALLERS)))
        store.save(*opened)
        Roster(store).invite([f"team{number}" for number in range(TEAMS)], None)
    for words in (["standings", contest], ["leaderboard"]):
        started = time.monotonic()
        subprocess.run([*RUNNER, *words, "--store", path], check=True, capture_output=True)
        print(f"{words[0]}: {time.monotonic() - started:.2f} s")
    command = [*RUNNER, "serve", contest, "--store", path, "--port=0", "--device=cpu", "--allow-weak-sandbox"]
    started = time.monotonic()
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r":(\d+)$", server.stdout.readline())[1])
            asyncio.run(get(port, "/"))
            print(f"The server's first page: {time.monotonic() - started:.2f} s")
            # The server warms a judge as it starts, which would take a core from the first bursts.
            time.sleep(10)
            with Store(path, writing=True) as store:
                slowest_ms = asyncio.run(measure(server, port, store, real, opened))
            print(f"The server holds {server.memory_info().rss / 1e6:.0f} MB.")
        finally:
            server.terminate()
    return int(slowest_ms > TARGET_MS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name), int(sys.argv[1]) if sys.argv[1:] else 100_000))
