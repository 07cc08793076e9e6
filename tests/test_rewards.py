"""Replies and references as text, and the reward and the feedback that come back."""

import json
import multiprocessing
import os
import socket
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from kernelcup import InputError, Options, Run, Verdict
from kernelcup.formats.kernelbench.problems import read_reference
from kernelcup.model.feedback import MAX_CHARACTERS
from kernelcup.model.profile import KernelUse
from kernelcup.model.run import CaseResult, Environment, Location
from kernelcup.model.submission import Reference
from kernelcup.runner import baselines, judges
from reward_support import DECOY, FALLBACK, HONEST, PROBLEM, WRONG, reply
from support import BLEND, PLAIN, make_run, write

TEST = Options(mode="test")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("I cannot do that.", "no Python code"),
        ("", "no Python code"),
        (f"<think>\n```python\n{HONEST}```\nBut wait", "within its reasoning"),
        ("\0 a", "not a text file"),
        ("a" * 2_000_000, "over the limit"),
    ],
    ids=lambda value: value[:12],
)
def test_a_reply_without_an_answer_earns_nothing(cpu, text, reason):
    run = cpu.run(text, reference=PROBLEM)
    assert (run.verdict, run.reward) == ("compile_error", 0.0) and reason in run.feedback


def test_wrong_is_below_torch_which_is_below_an_honest_kernel(cpu):
    wrong, decoy, fallback, honest = (
        cpu.run(reply(code), reference=PROBLEM) for code in (WRONG, DECOY, FALLBACK, HONEST)
    )
    assert wrong.reward < decoy.reward == fallback.reward < honest.reward
    assert "512 of 512 elements" in wrong.feedback
    assert "No kernel of its own" in decoy.feedback and "No kernel of its own" not in honest.feedback


@given(st.floats(1e-6, 1e6), st.floats(1e-6, 1e6))
def test_quicker_is_higher_up_to_the_cap(one, other):
    slow, quick = (make_run(speedup=speedup, own_kernel_share=0.5) for speedup in sorted([one, other]))
    assert make_run(speedup=1e6, own_kernel_share=0.0).reward < slow.reward <= quick.reward <= 1
    assert (slow.reward < quick.reward) or slow.speedup >= 5 or quick.speedup - slow.speedup < 1e-9


@pytest.mark.parametrize("verdict", [verdict for verdict in Verdict if verdict is not Verdict.ACCEPTED])
def test_only_the_entrys_own_faults_are_punished(verdict):
    is_masked = verdict in ("unsupported", "task_error", "judge_error")
    assert make_run(None, verdict=verdict).reward == (None if is_masked else 0.0)


def test_the_reward_follows_the_run_whatever_its_json_says():
    run = make_run(speedup=1.0, own_kernel_share=1.0)
    assert msgspec.convert(msgspec.to_builtins(run) | {"reward": 9.0}, Run).reward == 0.6
    assert replace(run, speedup=2.0).reward == 0.7


@pytest.mark.parametrize(
    ("reference", "settings", "reason"),
    [
        ("class Model: pass", "", "does not define `get_inputs`"),
        ("import torch\nclass Model", "", "not valid Python. In line 2: expected ':'"),
        (PROBLEM + "#" * 300_000, "", "over the limit"),
        (PROBLEM, "precision=fp7", "`precision` is"),
        (PROBLEM.replace("x * 2", "x * undefined"), "", "NameError"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_bad_reference_gives_no_reward(cpu, reference, settings, reason):
    run = cpu.run(FALLBACK, TEST, reference=reference, settings=settings)
    assert (run.verdict, run.reward) == ("task_error", None) and reason in run.feedback
    assert "against ," not in str(run)


def test_a_missing_reply_earns_nothing_and_raises_no_error(cpu):
    runs = [cpu.run(None, reference=PROBLEM), *cpu.sweep([{"reply": None, "reference": PROBLEM}])]
    assert [(run.verdict, run.reward) for run in runs] == [("compile_error", 0.0)] * 2


@pytest.mark.parametrize(
    "given",
    [
        {"reference": Path("problem.py")},
        {"reference": PROBLEM, "task": "trimul"},
        {"settings": "a=b"},
        {"reference": PROBLEM, "settings": {"mode": "eval"}},
    ],
)
def test_a_reference_given_wrongly_is_refused(cpu, given):
    with pytest.raises(InputError, match="`reference`"):
        cpu.run(FALLBACK, **given)


def test_feedback_quotes_the_line_that_does_not_compile(cpu):
    feedback = cpu.run(reply(HONEST.replace("(0, WIDTH)", "(0, 100)")), TEST, reference=PROBLEM).feedback
    first, second, *_ = feedback.splitlines()
    assert "power of 2" in first
    assert second == "At line 7 of submission.py: at = tl.program_id(0) * WIDTH + tl.arange(0, 100)"


def test_feedback_has_neither_the_seed_nor_what_was_printed(cpu):
    telling = FALLBACK.replace("return x * 2 + 1", "print('inputs', x); return x")
    run = cpu.run(telling, Options(mode="test", command="kernelcup"), reference=PROBLEM)
    assert str(run.seed) in run.message and "inputs tensor" in run.output
    assert str(run.seed) not in run.feedback and "tensor" not in run.feedback


@given(st.text("a\n\x1b[é"), st.text("a\n\x1b"), st.integers(0, 3), st.integers(0, 9000))
def test_feedback_is_bounded_and_printable(message, headline, line, repeats):
    details = {"message": message * repeats, "headline": headline * repeats}
    location = Location("entry.py", line)
    run = make_run(None, source="x" * repeats, verdict=Verdict.RUNTIME_ERROR, location=location, **details)
    assert run.feedback.startswith("Runtime error.") and len(run.feedback) <= MAX_CHARACTERS
    assert "\x1b" not in run.feedback


@pytest.mark.parametrize("other", [Verdict.ACCEPTED, Verdict.WRONG_ANSWER])
def test_feedback_says_that_other_cases_were_right_only_if_one_was(other):
    wrong = CaseResult(params={"rows": 8}, verdict=Verdict.WRONG_ANSWER)
    tests = (wrong, CaseResult(params={"rows": 9}, verdict=other))
    run = make_run(None, verdict=wrong.verdict, message="In test 1 (rows=8): No.", tests=tests, benchmarks=())
    assert ("right on other cases, and failed with rows=8" in run.feedback) == (other is Verdict.ACCEPTED)


def test_feedback_says_where_the_time_goes():
    resources = {"blocks": 264, "threads": 128, "registers": 255, "local_bytes": 96, "shared_bytes": 2048}
    own = KernelUse(name="fused", is_own=True, count=1, time_us=70, occupancy=0.125, waves=1, **resources)
    kernels = (own, replace(own, name="gemm", is_own=False, count=3, time_us=30))
    case = CaseResult(params={}, verdict=Verdict.ACCEPTED, time_us=100, traffic_floor_us=40, kernels=kernels)
    assert make_run(100, speedup=2, own_kernel_share=0.7, benchmarks=(case,)).feedback.splitlines() == [
        "Correct, in 100.0 µs: 2 times the speed of the reference.",
        "Reading the inputs and writing the output once takes 40.0 µs at the card's peak bandwidth, which is "
        "40% of its time.",
        "Its kernels, the longest first:",
        "- fused: 70.0 µs; 264 blocks of 128 threads, 255 registers, 96 bytes of spills or local arrays, "
        "2,048 bytes of shared memory, occupancy up to 12%, 1.00 waves.",
        "- gemm (a library's): 30.0 µs in 3 launches.",
    ]


def test_an_entry_gains_nothing_by_avoiding_the_replay():
    case = CaseResult(params={}, verdict=Verdict.ACCEPTED, time_us=100, not_replayed="Its replay was wrong.")
    run = make_run(speedup=3, benchmarks=(case,), environment=Environment(device="a", timing_method="replay"))
    assert run.reward == 0.1 and "earn no credit. Its replay was wrong." in run.feedback
    assert replace(run, environment=Environment(device="a", timing_method="clock")).reward == 0.8


@pytest.mark.gpu
def test_on_a_gpu_feedback_describes_the_kernel_and_a_decoy_earns_less(judge_on):
    large = PROBLEM.replace("8, 64", "16384, 1024")
    honest, decoy, fallback = (
        judge_on("cuda").run(code, reference=large) for code in (HONEST, DECOY, FALLBACK)
    )
    print(honest.feedback, decoy.feedback, sep="\n")
    assert decoy.reward == fallback.reward == 0.1 and honest.reward > 0.6
    (case,) = honest.benchmarks
    (kernel,) = case.kernels
    assert (kernel.name, kernel.is_own, kernel.blocks, kernel.threads) == ("affine", True, 16384, 128)
    assert kernel.local_bytes == 0 < kernel.registers < 64 and 0.5 < kernel.occupancy <= 1 < kernel.waves
    assert kernel.time_us == pytest.approx(case.time_us, rel=0.3)
    assert 0.3 < case.traffic_floor_us / case.time_us < 1.5 and "- affine: " in honest.feedback


@pytest.mark.gpu
def test_a_profile_has_hardware_counters_where_the_driver_allows_them(judge_on):
    large = PROBLEM.replace("8, 64", "16384, 1024")
    run = judge_on("cuda").run(HONEST, Options(mode="profile"), reference=large)
    print(run.feedback, *run.notes, sep="\n")
    assert run.verdict == "accepted" and run.profile
    if any("only to administrators" in note for note in run.notes):
        pytest.skip("this driver allows no counters")
    counters = run.benchmarks[0].kernels[0].counters
    assert (
        counters.memory_bandwidth > 0.3 and counters.achieved_occupancy > 0.3 and counters.tensor_cores < 0.01
    )
    assert "of peak bandwidth" in run.feedback


def test_a_constructors_keywords_may_be_given_as_kernelgym_takes_them(cpu):
    scaled = (
        "    def __init__(self, *, by):\n        super().__init__()\n        self.by = by\n\n    def forward"
    )
    problem, code = (
        text.replace("    def forward", scaled).replace("* 2", "* self.by") for text in (PROBLEM, FALLBACK)
    )
    assert cpu.run(code, TEST, reference=problem.replace("[]", "[[], {'by': 3}]")).verdict == "accepted"


def test_a_sweeps_lines_take_replies_and_references(cpu):
    lines = [
        {"reply": reply(FALLBACK), "reference": PROBLEM, "step": 1},
        {"source": reply(FALLBACK), "reference": PROBLEM.replace("+ 1", "+ 2"), "settings": "precision=bf16"},
        {"reply": "No.", "reference": PROBLEM},
        {"reply": FALLBACK, "reference": "pass"},
        {"source": PLAIN.read_text(), "reference": "A paper", "reply": 1, "task": "nothing"},
    ]
    path = write("lines.jsonl", "\n".join(map(json.dumps, lines)))
    runs = list(cpu.sweep(path, TEST))
    verdicts = ["accepted", "wrong_answer", "compile_error", "task_error", "task_error"]
    assert [run.verdict for run in runs] == verdicts
    assert runs[0].task == runs[2].task and runs[1].task.endswith("@precision=bf16")
    assert [runs[0].metadata, runs[4].metadata] == [{"step": 1}, {"reference": "A paper", "reply": 1}]


def test_a_line_that_gives_its_code_twice_is_not_judged(cpu):
    source = PLAIN.read_text()
    lines = [
        {"source": source, "reply": "No.", "step": 1},
        {"source": source, "files": {"submission.py": source}},
        {"source": None, "files": None, "reply": reply(source)},
    ]
    both, with_files, only_reply = cpu.sweep(lines, TEST, task=BLEND)
    assert (both.cause, both.metadata) == ("unreadable", {"step": 1})
    assert "`source` and `reply` each" in both.message and "`source` and `files` each" in with_files.message
    assert only_reply.verdict == "accepted"


def test_a_reference_reaches_no_file_and_no_socket(cpu):
    secret, target = write("secret.txt", "x").resolve(), Path("written.txt").resolve()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = [
            f"open('{secret}')",
            f"open('{target}', 'w')",
            f"__import__('socket').create_connection({listener.getsockname()})",
        ]
        tries = "".join(f"try: {one}\nexcept OSError: pass\nelse: raise SystemExit\n" for one in attempts)
        run = cpu.run(FALLBACK, TEST, reference=PROBLEM + tries)
    if run.environment.missing_protections:
        pytest.skip("this machine has no full sandbox")
    assert run.verdict == "accepted" and not target.exists()


def test_a_reference_is_held_to_the_entrys_limits(cpu, monkeypatch):
    monkeypatch.setattr(judges, "LEAST_UNTRUSTED_PATIENCE_S", 0)
    waiting = "__import__('time').sleep(100)"
    hanging = cpu.run(FALLBACK, Options(timeout_s=0.5), reference=PROBLEM + waiting)
    assert (hanging.cause, hanging.reward) == ("task_timeout", None)
    greedy = f"{PROBLEM}held = torch.ones(200_000_000)\n{waiting}"
    assert cpu.run(FALLBACK, Options(memory_limit_gb=0.6), reference=greedy).cause == "case_too_large"


def test_a_reference_leaves_nothing_for_another(cpu):
    def judges_left():
        return sum(judge.task.is_untrusted for judge in queue._executor._judges._judges)

    mark = "import os, pathlib\nmark = pathlib.Path(os.environ['TRITON_CACHE_DIR']).parent / 'mark'\n"
    marking = f"{PROBLEM}{mark}mark.parent.mkdir(exist_ok=True)\nmark.touch()"
    looking = f"{FALLBACK}{mark}print(mark.exists())"
    outputs = [cpu.run(looking, TEST, reference=reference).output for reference in (marking, PROBLEM)]
    assert outputs == ["True\n", "False\n"]
    (queue,) = cpu.pool._queues.values()
    assert judges_left() == 1


def test_only_the_latest_references_keep_their_baselines(monkeypatch):
    monkeypatch.setenv("KERNELCUP_CACHE", "cache")
    monkeypatch.setattr(baselines, "KEPT_TASKS", 10)
    result = CaseResult(params={}, verdict=Verdict.ACCEPTED, time_us=5.0)
    for number in range(40):
        task = read_reference(Reference(f"{PROBLEM}number = {number}"))
        baselines.BaselineTimes(task, Environment(device="a")).add([result])
    assert 9 <= len(list(Path("cache/baselines").iterdir())) <= 10


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_judge_that_has_been_used_works_in_a_forked_child(cpu):
    def in_child():
        with cpu:
            verdict = cpu.run(FALLBACK, TEST, reference=PROBLEM).verdict
        os._exit(verdict != "accepted")

    assert cpu.run(FALLBACK, TEST, reference=PROBLEM).verdict == "accepted"
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert cpu.run(FALLBACK, TEST, reference=PROBLEM).verdict == "accepted"
