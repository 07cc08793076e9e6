"""Each file in tests/verdicts is an entry whose leading comments say what it must get.

`verdict` gives the verdict and its cause, and without it the entry is accepted. `says` is a pattern for the
message; `at least` is the least end-to-end time in µs; `proof` is replay on a GPU unless given; `needs` is
the one device that it makes sense on. All share one judge, so none may upset the next.
"""

import re

import pytest

from support import VERDICTS


def expectations(path):
    return dict(re.findall(r"^# ([a-z ]+): (.+)$", path.read_text(), re.M))


def fixtures():
    for device, kind in (("cpu", "cpu"), ("cuda", "gpu")):
        for path in sorted(VERDICTS.glob("*/*.py")):
            if expectations(path).get("needs", kind) == kind:
                marks = [pytest.mark.gpu] if kind == "gpu" else []
                yield pytest.param(path, device, marks=marks, id=f"{kind}-{path.parent.name}-{path.stem}")


@pytest.mark.parametrize(("path", "device"), list(fixtures()))
def test_an_entry_gets_the_verdict_that_it_names(judge, path, device):
    expected = expectations(path)
    limits = {"timeout_s": "timeout", "memory_limit_gb": "memory limit"}
    options = {option: float(expected[key]) for option, key in limits.items() if key in expected}

    run = judge(path, device=device, **options)

    found = ", ".join(filter(None, [run.verdict, run.cause]))
    assert found == expected.get("verdict", "accepted"), f"{run.message}\n{run.output}"
    assert re.search(expected.get("says", "." if run.cause else "^$"), run.message, re.S), run.message
    assert "kernelcup/" not in run.message
    if "at least" in expected:
        assert min(case.end_to_end_us for case in run.benchmarks) >= float(expected["at least"])
    if device == "cuda" and run.verdict == "accepted":
        assert {case.proof for case in run.benchmarks} == {expected.get("proof", "replay")}, run.notes
    if run.verdict != "accepted":
        assert run.score_us is None and not run.ranked
