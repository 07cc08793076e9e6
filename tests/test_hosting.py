"""A server's process: crashes, a full disk and the sandbox."""

import contextlib
import random
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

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
from support import cli, wait_until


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
