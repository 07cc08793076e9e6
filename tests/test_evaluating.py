"""`serve --evaluate`, through KernelGYM's routes, `Judge(server=URL)` and the trainers' reward functions."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from msgspec.structs import replace

from kernelcup import InputError, Judge, Options
from kernelcup.formats.catalog import find_task
from kernelcup.model.options import Limits
from kernelcup.model.task import Task
from kernelcup.rewards import slime, verl
from kernelcup.server import hosting
from kernelcup.server.evaluate import evaluations
from kernelcup.server.evaluate.app import make_app
from kernelcup.server.evaluate.evaluations import Evaluations
from kernelcup.server.evaluate.queue import Queue
from kernelcup.sweep import remote
from reward_support import DECOY, FALLBACK, HANGING, HONEST, PROBLEM, WRONG, reply
from serving import LAPTOP, lacked_by_the_client
from support import BLEND, PLAIN, ROOT, RUNNER, cli, wait_until, write

TEST = Options(mode="test")
TOKEN = "a-token-of-enough-length"
BROKEN = "class ModelNew(:"


@contextlib.contextmanager
def evaluating(judge, places=8, token="", port=0, **limits):
    """A server in a thread, with the tests' warm judge."""
    queue = Queue(judge, Limits(**limits), places)
    with (
        hosting.listen("127.0.0.1", port) as listener,
        contextlib.closing(Evaluations(queue, Path("answers"))) as tasks,
        httpx.Client(base_url=hosting.address_of(listener), timeout=120) as client,
    ):
        app = make_app(tasks, token)
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=0))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


def task(task_id, code, **others):
    return {"task_id": task_id, "reference_code": PROBLEM, "kernel_code": code, "backend": "triton"} | others


def active(client):
    return client.get("/health").json()["active_tasks"]


def test_kernelgyms_fields_tell_each_kind_of_entry(cpu):
    renamed = {"entry_point": "Net", "reference_code": PROBLEM.replace("Model", "Net")}
    tasks = [
        task("right", reply(HONEST.replace("ModelNew", "NetNew")) + "\n```python\nprint(1)\n```", **renamed),
        task("wrong", WRONG),
        task("decoy", DECOY),
        task("broken", BROKEN),
        task("hanging", HANGING, timeout=0.5),
        task("no problem", HONEST, reference_code="pass"),
    ]
    with evaluating(cpu) as client:
        batch = client.post("/evaluate/batch", json={"batch_id": "b", "tasks": tasks}).json()
        assert client.get("/results/wrong").json() == batch["results"][1]
        assert "SyntaxError" in client.get("/status/broken").json()["error_message"]
        assert client.get("/health").json()["total_processed"] == 6
    keys = ("task_id", "status", "compiled", "correctness", "decoy_kernel", "error_code")
    assert [(*map(result.get, keys), result["metadata"]["reward"]) for result in batch["results"]] == [
        ("right", "completed", True, True, False, None, 0.5),
        ("wrong", "completed", True, False, False, "CORRECTNESS_ERROR", 0.0),
        ("decoy", "completed", True, True, True, None, 0.1),
        ("broken", "failed", False, False, False, "COMPILATION_ERROR", 0.0),
        ("hanging", "timeout", True, False, False, "TIMEOUT_ERROR", 0.0),
        ("no problem", "failed", False, False, False, "VALIDATION_ERROR", None),
    ]
    assert (batch["completed_tasks"], batch["failed_tasks"]) == (3, 3)


def test_the_clients_package_judges_a_reply_and_prints_its_run(cpu):
    with evaluating(cpu) as client:
        judge = f"kernelcup.Judge(server='{client.base_url}')"
        write("trainer.py", f"import kernelcup\nprint({judge}.run({WRONG!r}, reference={PROBLEM!r}))")
        command = [sys.executable, "-c", LAPTOP, " ".join(lacked_by_the_client("rewards")), "trainer.py"]
        settings = os.environ | {"PYTHONPATH": str(ROOT / "harness")}
        assert "wrong_answer" in subprocess.check_output(command, text=True, env=settings)


def test_an_id_never_gives_another_requests_answer_and_only_the_latest_are_kept(cpu, monkeypatch):
    monkeypatch.setattr(evaluations, "KEPT_ANSWERS", 2)
    with evaluating(cpu) as client:
        first = client.post("/evaluate", json=task("a/b", "No code.")).json()
    with evaluating(cpu) as client:
        assert client.post("/evaluate", json=task("a/b", "No code.")).json() == first
        assert client.post("/evaluate", json=task("a/b", "<think>")).status_code == 409
        client.post("/evaluate", json=task("a/b", "<think>", force_refresh=True))
        assert "reasoning" in client.get("/results/a/b").json()["error_message"]
        client.post("/evaluate/batch", json={"batch_id": "", "tasks": [task("c", ""), task("d", "")]})
        assert [client.get(f"/status/{name}").status_code for name in ("a/b", "c", "d")] == [404, 200, 200]


def test_a_full_queue_says_when_to_retry_and_a_cancelled_task_frees_its_place(cpu):
    with evaluating(cpu, places=2) as client, ThreadPoolExecutor() as callers:
        sent = [callers.submit(client.post, "/evaluate", json=task("first", HANGING)) for _ in range(2)]
        wait_until(lambda: client.get("/status/first").json().get("status") == "processing")
        callers.submit(client.post, "/evaluate", json=task("second", HANGING))
        wait_until(lambda: client.get("/status/second").json().get("queue_position") == 1)
        refused = client.post("/evaluate", json=task("third", HONEST))
        assert refused.status_code == 429 and int(refused.headers["retry-after"]) >= 1
        assert client.post("/evaluate", json=task("first", HONEST)).status_code == 409
        assert client.get("/results/first").status_code == 404
        with Judge(server=str(client.base_url)) as judge:
            patient = judge.submit(BROKEN, reference=PROBLEM)
            codes = [client.delete(f"/tasks/{name}").status_code for name in ("second", "first", "first")]
            assert codes == [200, 200, 404]
            assert patient.result().verdict == "compile_error"
        assert {one.result().json()["error_message"] for one in sent} == {"The task was cancelled."}


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/evaluate", {"task_id": "a"}, "reference_code"),
        ("/evaluate", task("", HONEST), "task_id"),
        ("/evaluate", task("a", "#" * 100_001), "kernel_code"),
        ("/evaluate", task("a", HONEST, workflow="kernel_simple"), "workflow"),
        ("/evaluate", task("a", HONEST, entry_point="a; b"), "entry_point"),
        ("/evaluate/batch", {"batch_id": "", "tasks": [task("a", ""), task("a", "")]}, "the same `task_id`"),
        ("/evaluate/batch", {"batch_id": "", "tasks": [task(str(n), "") for n in range(9)]}, "8 places"),
        ("/api/judge", {}, "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(cpu, path, body, reason):
    with evaluating(cpu) as client:
        response = client.post(path, json=body)
        assert response.status_code == 400 and reason in response.json()["message"]


def test_callers_need_the_token(cpu, monkeypatch):
    with evaluating(cpu, token=TOKEN) as client:
        assert client.get("/health").json()["status"] == "healthy"
        assert client.post("/evaluate", json=task("a", HONEST)).status_code == 401
        assert client.get("/status/a", auth=("", "other")).status_code == 401
        assert client.get("/status/a", auth=("trainer", TOKEN)).status_code == 404
        assert client.get("/status/a", auth=("", TOKEN), headers={"Origin": "null"}).status_code == 403
        with Judge(server=str(client.base_url)) as judge, pytest.raises(InputError, match="KERNELCUP_TOKEN"):
            judge.run(HONEST, reference=PROBLEM)
        monkeypatch.setenv("KERNELCUP_TOKEN", TOKEN)
        with Judge(server=str(client.base_url)) as judge:
            assert judge.capacity.devices == cpu.capacity.devices


def test_the_flag_is_refused_with_a_contest_and_in_the_open_without_a_token():
    assert "contest" in cli("serve", "--evaluate", write("contest.yml", ""), expect=2).stderr
    words = "serve", "--evaluate", "--host", "0.0.0.0", "--port", "0", "--allow-weak-sandbox"
    assert "needs a token" in cli(*words, expect=2, KERNELCUP_TOKEN="short").stderr


def test_a_judge_works_through_a_server_as_it_does_here(cpu):
    with evaluating(cpu) as client, Judge(BLEND, server=str(client.base_url), store="runs.db") as judge:
        code = f"{WRONG}# \u2028\x85\n"
        run = judge.run({"reply": reply(code), "reference": PROBLEM, "step": 3})
        assert (run.reward, run.metadata, run.entry.files) == (0.0, {"step": 3}, {"submission.py": code})
        swept = judge.sweep([PLAIN, {"reply": code, "reference": PROBLEM, "step": 3}], Options(test=1))
        assert [other.verdict for other in swept] == ["accepted", "wrong_answer"]
        (caseless,) = judge.sweep(
            [PLAIN], task=Task(name="t", version="1", files={}, tests=[], benchmarks=[], ranking_by="geom")
        )
        assert caseless.cause == "unsupported_task"
        assert judge.compare("pass", "pass").old.cause == "no_entry_point"
        assert judge.check_task(replace(find_task(BLEND), unsupported="No.")).failure.message == "No."
        with pytest.raises(InputError, match="no test 99"):
            judge.run(PLAIN, Options(test=99))


def test_a_caller_gets_no_more_than_the_operator_allows(cpu):
    with evaluating(cpu, timeout_s=0.5) as client, Judge(server=str(client.base_url)) as judge:
        assert "after 0.5 s" in judge.run(HANGING, Options(timeout_s=500), reference=PROBLEM).feedback
        with pytest.raises(InputError, match="saves no tensors"):
            judge.run(HONEST, Options(dump_folder="."), reference=PROBLEM)
        with pytest.raises(InputError, match="reads none"):
            judge.run(PLAIN, task=replace(find_task(BLEND), data_folders=(str(Path.cwd()),)))


def test_cancelling_stops_the_entry_on_the_server(cpu):
    with evaluating(cpu) as client, Judge(server=str(client.base_url)) as judge:
        stages = []
        future = judge.submit(HANGING, reference=PROBLEM, on_progress=lambda now: stages.append(now.stage))
        wait_until(lambda: "testing" in stages)
        assert future.cancel()
        wait_until(lambda: active(client) == 0)


def test_a_wrong_address_raises_and_a_lost_server_gives_no_reward(cpu, monkeypatch):
    monkeypatch.setattr(remote, "RESTART_S", 0)
    with evaluating(cpu) as client:
        judge = Judge(server=(url := str(client.base_url)))
        assert judge.capacity.device_count == 1
        with Judge(server=f"{url}/other") as lost, pytest.raises(InputError, match="does not answer as"):
            lost.run(HONEST, reference=PROBLEM)
    with judge:
        run = judge.run(HONEST, reference=PROBLEM)
    assert (run.cause, run.reward) == ("machine_failed", None)
    with Judge(server=url) as judge, pytest.raises(InputError, match="cannot be reached"):
        judge.run(HONEST, reference=PROBLEM)


def test_a_judge_waits_out_a_server_that_is_killed(cpu):
    command = [*RUNNER, "serve", "--evaluate", "--port", "0", "--device", "cpu", "--allow-weak-sandbox"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            judge, has_begun = Judge(server=url), threading.Event()
            future = judge.submit(HONEST, reference=PROBLEM, on_progress=lambda progress: has_begun.set())
            assert has_begun.wait(60)
        finally:
            server.kill()
    with judge, evaluating(cpu, port=httpx.URL(url).port):
        assert future.result().reward == 0.5


def test_verl_gets_a_number_for_every_key_with_no_library_of_a_judge(cpu):
    program = f"""import sys
sys.modules.update(dict.fromkeys(["torch", "triton", "numpy", "cuda", "fastapi", "jinja2", "safetensors"]))
from kernelcup.rewards.verl import compute_score
print(compute_score(data_source="", solution_str={reply(WRONG)!r}, ground_truth={PROBLEM!r})["verdict"])"""
    with evaluating(cpu) as client:
        variables = {"KERNELCUP_SERVER": (url := str(client.base_url)), "PYTHONPATH": str(ROOT / "harness")}
        printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | variables)
        rows = {"solution_strs": [reply(HONEST), "No.", HONEST], "ground_truths": [PROBLEM] * 3}
        extras = [None, {}, {"kernelbench_settings": "a=b"}]
        scores = verl.compute_scores([""] * 3, **rows, extra_infos=extras, server=url, unjudged_score=0.25)
    assert printed == b"wrong_answer\n"
    numbers = [(score["score"], score["judged"], score["acc"], score["speedup"]) for score in scores]
    assert numbers == [(0.5, 1, 1, 0), (0, 1, 0, 0), (0.25, 0, 0, 0)]


def test_slime_drops_a_sample_without_a_reward_and_keeps_its_groups_mean(cpu):
    def sample(response, label=PROBLEM):
        return SimpleNamespace(response=response, label=label, metadata={"a": 1}, remove_sample=False)

    group = [sample(reply(HONEST)), sample("No."), sample(FALLBACK, "pass")]
    with evaluating(cpu) as client:
        args = SimpleNamespace(rm_url=str(client.base_url))
        assert asyncio.run(slime.reward(args, group)) == [0.5, 0.0, 0.25]
        assert asyncio.run(slime.reward(args, sample("No."))) == 0.0
    assert [one.remove_sample for one in group] == [False, False, True]
    assert group[1].metadata["a"] == 1 and "no Python code" in group[1].metadata["kernelcup"]["feedback"]
