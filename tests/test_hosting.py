"""A server's process: crashes, a full disk and the sandbox."""

import contextlib
import random
import re
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil
import pytest

from kernelcup.results.store import Store
from serving import (
    RIGHT,
    STORE,
    WRONG,
    Visitor,
    invite,
    restarts,
    server_process,
    write_contest,
)
from support import ROOT, cli, wait_until


def test_twenty_crashes_under_load_lose_nothing_and_rank_nothing_twice():
    tokens, chance, acknowledged = invite("ada", "bo", "cy"), random.Random(17), []

    def upload(url, token, arrivals):
        with Visitor(url, token) as visitor, contextlib.suppress(httpx.TransportError):
            while True:
                source = RIGHT if len(acknowledged) % 8 == 0 else "not python"
                acknowledged.append(visitor.order(source).raise_for_status().json()["submission"])
                arrivals.release()

    def judged():
        with Store(STORE) as store:
            return Counter(run.submission for run in store.history())

    with restarts(write_contest()) as restart:
        for crash in range(20):
            process, url = restart()
            # A judge takes seconds to start, so only some of the crashes wait for one that is at work.
            if crash % 7 == 6:
                before = judged()
                wait_until(lambda before=before: judged() != before)
            arrivals = threading.Semaphore(0)
            uploaders = [threading.Thread(target=upload, args=(url, token, arrivals)) for token in tokens]
            for uploader in uploaders:
                uploader.start()
            assert arrivals.acquire(timeout=60)
            time.sleep(chance.uniform(0, 0.005))
            process.kill()
            for uploader in uploaders:
                uploader.join()
        restart()
        wait_until(lambda: set(judged()) >= set(acknowledged), patience_s=180)
    assert set(judged().values()) == {1}


def test_a_full_disk_refuses_new_entries_and_loses_none_that_was_acknowledged():
    (ada,) = invite("ada")
    with server_process(write_contest()) as (process, url), Visitor(url, ada) as visitor:
        server = psutil.Process(process.pid)
        usual = server.rlimit(psutil.RLIMIT_FSIZE)
        first = visitor.order(RIGHT).json()["number"]
        server.rlimit(psutil.RLIMIT_FSIZE, (Path(f"{STORE}-wal").stat().st_size, usual[1]))
        refused = visitor.order(WRONG)
        assert refused.status_code == 507 and "cannot use its disk" in refused.text
        assert visitor.get("/").is_success and visitor.get("/health").status_code == 507
        server.rlimit(psutil.RLIMIT_FSIZE, usual)
        assert visitor.get("/health").is_success
        assert visitor.verdict(first)["verdict"] == "accepted" and len(visitor.read("/api/submissions")) == 1


def test_it_refuses_to_start_without_the_full_sandbox():
    assert "--allow-weak-sandbox" in cli("serve", "--port", 0, expect=2, KERNELCUP_SANDBOX="none").stderr


@pytest.mark.gpu
def test_a_triton_entry_that_is_sent_through_the_site_is_ranked_by_replay():
    (ada,), entry = invite("ada"), ROOT / "submissions/rmsnorm_h2048/one_trip.py"
    words = write_contest(tasks=["rmsnorm_h2048"]), "--device", "cuda", "--allow-weak-sandbox"
    with server_process(*words) as (_, url), Visitor(url) as browser, Visitor(url, ada) as api:
        browser.sign_in(ada)
        form = dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', browser.get("/submissions").text))
        file = {"file": (entry.name, entry.read_bytes())}
        assert browser.post("/submissions", data=form | {"mode": "leaderboard"}, files=file).is_redirect
        run = api.read(f"/api/runs/{api.verdict(1)['run']}")["run"]
        print(run["environment"], run["score_us"], run["notes"])
        assert run["verdict"] == "accepted", run["message"]
        assert {case["proof"] for case in run["benchmarks"]} == {"replay"}
        assert "ada holds rank 1 of 1" in browser.get(f"/runs/{run['id']}").text
        assert "timed by replay" in browser.get("/tasks/rmsnorm_h2048").text
