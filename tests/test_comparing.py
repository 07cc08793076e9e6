"""When two times, or two sources, count as the same."""

from pathlib import Path

import pytest

from kernelcup.model.run import Environment
from kernelcup.results.compare import compare_runs
from kernelcup.results.store import Store
from support import cli, make_run


@pytest.mark.parametrize(
    ("new_us", "method", "outcome"), [(108, "clock", "inconclusive"), (100.2, "cupti", "same")]
)
def test_the_same_means_that_a_tenth_either_way_is_ruled_out(new_us, method, outcome):
    environment = Environment(device="Some device", timing_method=method)
    old, new = (make_run(time_us, environment=environment) for time_us in (100.0, new_us))
    assert compare_runs(old, new).outcome == outcome


@pytest.mark.parametrize(
    ("source", "change"),
    [("a\nb", ["- b", "+ b", "\\ No newline at the end of the file"]), ("a\nb\r\n", ["- b", "+ b\\r"])],
)
def test_a_diff_shows_a_change_in_how_a_line_ends(source, change):
    old, new = make_run(source="a\nb\n"), make_run(source=source)
    with Store(Path("kernelcup.db"), writing=True) as store:
        store.save(old)
        store.save(new)
    assert "".join(f"  {line}\n" for line in change) in cli("diff", old.id, new.id).stdout
