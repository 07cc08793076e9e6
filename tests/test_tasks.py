"""Writing, reading and checking tasks."""

import shutil
from pathlib import Path

import pytest

from kernelcup import InputError, Mode
from kernelcup.formats.catalog import find_task
from support import BLEND, DEVICES, PLAIN, ROOT, cli, cli_json, write

BUNDLED = sorted(path.name for path in (ROOT / "tasks").iterdir())
TASK_YML = (BLEND / "task.yml").read_text()
REFERENCE = (BLEND / "reference.py").read_text()
ANSWER = 'torch.tanh(x) * settings["weight"]'
ONE_CASE = "tests:\n  - {rows: 16}\n"


def variant(name="blend", **files):
    """A copy of the blend task, with `task_yml` or `reference_py` replaced."""
    shutil.copytree(BLEND, name, dirs_exist_ok=True)
    for file, content in files.items():
        write(Path(name, file.replace("_", ".")), content)
    return Path(name)


def test_a_new_task_is_sound_and_reaches_a_board_in_three_commands():
    cli("new", "gated")
    assert "gated is sound" in cli("check-task", "gated", "--device", "cpu").stdout
    cli("--sub", "reference/gated/baseline.py", "--device", "cpu")
    assert [board["task"] for board in cli_json("leaderboard")["boards"]] == ["gated"]
    assert "exists already" in cli("new", "gated", expect=2).stderr
    assert "cannot name a task" in cli("new", "../outside", expect=2).stderr


@pytest.mark.parametrize("device", DEVICES)
def test_a_new_tasks_starter_is_accepted(judge, device):
    cli("new", "gated")
    run = judge(Path("reference/gated/starter.py"), "gated", device)
    assert run.verdict == "accepted", run.message


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", BUNDLED)
def test_every_bundled_task_is_sound(judge_on, name, device):
    findings = judge_on(device).check_task(name).findings
    assert len(findings) >= 8 and [str(finding) for finding in findings if not finding.passed] == []


@pytest.mark.parametrize("device", DEVICES)
def test_a_generator_may_draw_from_the_global_stream(judge_on, device):
    task = variant(reference_py=REFERENCE.replace(", generator=generator", ""))
    findings = judge_on(device).check_task(task).findings
    assert findings and [str(finding) for finding in findings if not finding.passed] == []


def test_check_task_fails_a_tolerance_that_zeros_pass():
    loose = variant(reference_py=REFERENCE.replace("atol=1e-4", "atol=10"))
    assert "FAILED  an output of zeros fails" in cli("check-task", loose, "--device", "cpu", expect=1).stdout


@pytest.mark.parametrize(
    ("old", "new", "flaw"),
    [
        ("manual_seed(seed)", "manual_seed(0)", "another seed gives another input"),
        ("manual_seed(seed)", "manual_seed(__import__('time').time_ns())", "one seed gives one input"),
        ('torch.tanh(x) * settings["weight"]', "x", "an echoed input fails"),
        ('torch.tanh(x) * settings["weight"]', "x * 1e-6 + 3", "a constant fails"),
        ("torch.tanh(x)", "torch.log(x)", "the reference is finite"),
        (
            "torch.tanh(x)",
            "torch.tanh(x) + __import__('time').time_ns() % 997",
            "the reference passes its own check",
        ),
    ],
)
def test_an_unsound_task_is_found_out(judge_on, old, new, flaw):
    findings = judge_on("cpu").check_task(variant(reference_py=REFERENCE.replace(old, new))).findings
    assert flaw in {finding.check for finding in findings if not finding.passed}


def flaws_of(soundness):
    return {flaw.check: flaw.detail for flaw in soundness.flaws}


def checked_by(rule, answer=ANSWER):
    """The blend task with a hand-written checker."""
    checker = f"def check_implementation(data, got):\n    right = ref_kernel(data)\n    return {rule}, ''\n"
    return variant(reference_py=REFERENCE.replace(ANSWER, answer) + checker)


@pytest.mark.parametrize(
    ("rule", "answer", "flaw", "detail"),
    [
        ("torch.allclose(got[0], right[0])", "x.tanh(), x.sum(-1)", "one wrong output", "the output[1]"),
        ("torch.allclose(got[0], right[0])", "x.tanh(), x.sum().item()", "one wrong output", "the output[1]"),
        ("torch.allclose(got[:2], right[:2])", ANSWER, "a partly wrong output", "last eighth"),
        ("torch.allclose(got[:, :-1], right[:, :-1])", ANSWER, "a partly wrong output", "last column"),
    ],
)
def test_each_output_is_spoilt_by_itself_and_in_part(judge_on, rule, answer, flaw, detail):
    assert detail in flaws_of(judge_on("cpu").check_task(checked_by(rule, answer)))[f"{flaw} fails"]


def test_a_borderline_tolerance_is_unsound_every_time(judge_on):
    softmax = REFERENCE.replace(ANSWER, "x.softmax(-1)").replace("128", "65536")
    task = variant(
        reference_py=softmax.replace("rtol=1e-4, atol=1e-4", "rtol=1e-2, atol=1e-3"), task_yml=ONE_CASE
    )
    first, second = (judge_on("cpu").check_task(task) for _ in range(2))
    assert "a partly wrong output fails" in flaws_of(first) and first == second


def test_an_infinity_that_is_meant_is_sound_and_an_overflow_is_not(judge_on):
    masked = REFERENCE.replace(ANSWER, "x.masked_fill(x < -1, -torch.inf)")
    assert judge_on("cpu").check_task(variant(reference_py=masked, task_yml=ONE_CASE)).is_sound
    overflowing = REFERENCE.replace(ANSWER, "(x.half() * 200).square().sqrt()")
    task = variant(reference_py=overflowing, task_yml=ONE_CASE)
    assert "overflows" in flaws_of(judge_on("cpu").check_task(task))["the reference is finite"]


def test_a_reference_without_an_exact_answer_is_sound(judge_on):
    on_bits = REFERENCE.replace(ANSWER, "(x.tanh().view(torch.int32) | 1).view(torch.float32)")
    assert flaws_of(judge_on("cpu").check_task(variant(reference_py=on_bits, task_yml=ONE_CASE))) == {}


def test_a_reference_that_is_noisier_than_its_tolerance_is_named(judge_on, judge):
    task = variant(reference_py=REFERENCE.replace(ANSWER, "(x.half() * x.half()).float()"), task_yml=ONE_CASE)
    assert "the tolerance covers the reference's own error" in flaws_of(judge_on("cpu").check_task(task))
    run = judge("def run(x, *rest):\n    return x * x\n", task, mode=Mode.TEST)
    assert (run.verdict, run.as_published) == ("accepted", False)


@pytest.mark.parametrize("role", ["baseline", "starter"])
def test_a_task_whose_own_entry_crashes_is_unsound(judge_on, role):
    task = variant("tasks/blend", task_yml=ONE_CASE)
    write(f"reference/blend/{role}.py", "def custom_kernel(data):\n    return 1 / 0\n")
    assert "ZeroDivisionError" in flaws_of(judge_on("cpu").check_task(task))[f"the {role} is accepted"]
    write(f"reference/blend/{role}.py", "def custom_kernel(data):\n    return data[0].cuda()\n")
    soundness = judge_on("cpu").check_task(task)
    assert soundness.is_sound and f"The {role} was not checked" in soundness.notes[0]


def test_a_wide_case_that_passes_in_a_narrow_dtype_is_found_and_can_be_mended(judge_on, judge):
    cases = "tests:\n  - {rows: 16, dtype: float32}\n  - {rows: 16, dtype: bfloat16}\n"
    mixed = REFERENCE.replace("(rows, seed,", "(rows, dtype, seed,").replace(
        "    return x, {",
        "    x, weight = x.to(getattr(torch, dtype)), weight.to(getattr(torch, dtype))\n    return x, {",
    )
    loose = variant("loose", task_yml=cases, reference_py=mixed.replace("1e-4", "2e-2"))
    assert list(flaws_of(judge_on("cpu").check_task(loose))) == ["a wide case fails in a narrow dtype"]
    by_dtype = mixed.replace("1e-4", "{torch.float32: 1e-5, torch.bfloat16: 2e-2}")
    strict = variant("strict", task_yml=cases, reference_py=by_dtype)
    assert judge_on("cpu").check_task(strict).is_sound
    narrow = "def run(x, settings, out):\n    return (x.bfloat16().tanh() * settings['weight']).to(x.dtype)\n"
    assert [judge(narrow, task).verdict for task in (loose, strict)] == ["accepted", "wrong_answer"]


def test_check_task_names_the_wrong_kernels_that_a_task_accepts(judge_on):
    positive = REFERENCE.replace("x = torch.randn", "x = torch.rand").replace("torch.tanh(x)", "x.abs()")
    soundness = judge_on("cpu").check_task(variant(task_yml=ONE_CASE, reference_py=positive))
    assert soundness.is_sound and "leaves out operation 1, `abs`" in soundness.notes[0]
    assert not judge_on("cpu").check_task(variant(task_yml=f"{ONE_CASE}probes: true\n")).notes
    slight = REFERENCE.replace("1e-4", "5e-2").replace(ANSWER, f"({ANSWER}).add(0.02)")
    flaws = flaws_of(judge_on("cpu").check_task(variant(task_yml=ONE_CASE, reference_py=slight)))
    assert "leaves out operation 3, `add`" in flaws["the wrong kernels fail"]


def test_check_task_says_when_there_are_no_cases_for_the_device(judge_on):
    with pytest.raises(InputError, match="no cases for CPU"):
        judge_on("cpu").check_task(variant(task_yml=f"{ONE_CASE}cpu_tests: []\n"))


def test_an_input_that_cannot_be_pickled_is_the_tasks_fault(judge):
    run = judge(
        PLAIN, variant(reference_py=REFERENCE.replace('{"weight": weight}', '{"f": (n for n in [])}'))
    )
    assert run.verdict == "task_error" and "Pickling the inputs" in run.message


@pytest.mark.parametrize(
    ("old", "new", "verdict", "cause"),
    [
        ("torch.tanh(x)", "torch.log(x)", "task_error", "contains NaN"),
        ("torch.tanh(x)", "x / None", "task_error", 'File "reference.py", line'),
        ("import torch", "import aiter_kernels, torch", "unsupported", "needs the package `aiter_kernels`"),
        ("torch.empty_like(x)", "torch.empty_like(x).cuda()", "unsupported", "needs a CUDA GPU"),
        ("torch.tanh(x)", "torch.empty(1 << 50)", "unsupported", "not the entry's fault"),
        ("torch.tanh(x)", "__import__('time').sleep(60)", "task_error", "ran for over 1 s"),
    ],
)
def test_a_tasks_fault_is_never_the_entrants(judge, old, new, verdict, cause):
    limit = "test_timeout: 1\n" if "sleep" in new else ""
    task = variant(reference_py=REFERENCE.replace(old, new), task_yml=TASK_YML + limit)
    run = judge(PLAIN, task, mode=Mode.TEST)
    assert run.verdict == verdict and cause in run.message


def test_a_task_saved_another_way_is_the_same_task():
    def saved(text):
        return b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()

    commented = f'"""Größe."""\n# a remark\n{REFERENCE}'.replace('"weight"', "'weight'")
    listed = TASK_YML.replace("{rows: 3}", '{rows: "3", seed: 5}  # small')
    other = variant("my tâsks/blend", reference_py=saved(commented), task_yml=saved(listed))
    assert find_task(other).version == find_task(BLEND).version
    assert find_task("BLEND", [other.parent]).name == "blend"


@pytest.mark.parametrize(
    "files",
    [
        {"reference_py": REFERENCE.replace("1e-4", "1e-3")},
        {"task_yml": TASK_YML.replace("32", "33")},
        {"task_yml": TASK_YML.replace("geom", "mean")},
    ],
)
def test_a_change_of_meaning_is_a_new_version(files):
    assert find_task(variant(**files)).version != find_task(BLEND).version


@pytest.mark.parametrize(
    ("spelling", "value"),
    [("2e-2", 0.02), ('"0.02"', 0.02), ("False", False), ('"false"', False), ("wide", "wide")],
)
def test_a_value_means_what_was_meant(spelling, value):
    (case,) = find_task(variant(task_yml=f"tests:\n  - rows: {spelling}\n")).tests
    assert case["rows"] == value and type(case["rows"]) is type(value)


BOMB = "a: &a [1,1,1,1,1,1,1,1]\n" + "".join(
    f"{b}: &{b} [{f'*{a},' * 8}]\n" for a, b in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.mark.parametrize(
    ("task_yml", "complaint"),
    [
        (
            TASK_YML.replace("benchmarks", "benchmark"),
            r"task.yml:6: unknown key `benchmark`. Did you mean 'benchmarks'",
        ),
        (
            TASK_YML.replace("{rows: 16}", "{row: 16}"),
            r"task.yml:5: .* no parameter `row`. Did you mean 'rows'",
        ),
        (TASK_YML.replace("  - {rows: 16}", "\t- {rows: 16}"), r"task.yml:5: .* tab"),
        (TASK_YML.replace("geom", "fastest"), r"task.yml:2: in `ranking_by`"),
        (TASK_YML + "tests: []\n", r"task.yml:8: .*duplicate key .tests."),
        (f"```yaml\n{TASK_YML}```\n", r"task.yml:1: .* Markdown fence"),
        ("", r"task.yml:1: expected keys"),
        ("description: nothing\n", r"no `tests` and no `benchmarks`"),
        (TASK_YML + "#" * 300_000, r"over the limit of 256 KiB"),
        (BOMB, r"expands to over"),
        ("tests: " + "[" * 100, r"nested over 32 levels"),
    ],
    ids=lambda value: value[:40],
)
def test_a_faulty_task_file_is_refused_with_its_place(task_yml, complaint):
    with pytest.raises(InputError, match=complaint):
        find_task(variant(task_yml=task_yml))
