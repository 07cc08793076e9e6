import os
import random
import signal
from types import SimpleNamespace

import hypothesis
import pytest

from kernelcup import Judge, Options
from kernelcup.runner import executor
from support import BLEND, BROWSER, HAS_GPU

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
hypothesis.settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and would pass that on to the runners that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # One after another, since some of them watch the card's memory.
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.xdist_group("gpu"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("there is no GPU")
    # A run's secret seed follows the test's name, so that a failure repeats. `--seed` would unrank the run.
    seeds = random.Random(f"{item.name} {os.environ.get('KERNELCUP_TEST_SEED', 0)}")
    executor.secrets = SimpleNamespace(randbits=seeds.getrandbits)


@pytest.fixture(scope="session", autouse=True)
def _private_settings(tmp_path_factory):
    for name in ("KERNELCUP_STORE", "KERNELCUP_TASKS", "GITHUB_ACTIONS"):
        os.environ.pop(name, None)
    os.environ["KERNELCUP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def judge_on():
    """A warm judge for each device, which saves most tests the import of torch."""
    with Judge(device="cpu") as on_cpu, Judge(device="cuda") as on_gpu:
        yield {"cpu": on_cpu, "cuda": on_gpu}.get


@pytest.fixture(scope="session")
def judge(judge_on):
    """Judges a path or a source, for a task's path or name."""

    def run(source, task=BLEND, device="cpu", **options):
        return judge_on(device).run(source, Options(**options), task=task)

    return run


@pytest.fixture(scope="module")
def playwright():
    """Playwright runs an event loop in this thread for as long as it is open, so no other module has it."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=25_000)
    with sync_playwright() as opened:
        yield opened


@pytest.fixture(scope="module")
def chromium(playwright):
    if BROWSER is None:
        pytest.skip("there is no Chromium")
    return playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def page(chromium):
    with chromium.new_context(timezone_id="Asia/Tokyo", locale="en-GB") as context:
        yield context.new_page()


@pytest.fixture
def cpu(judge_on):
    return judge_on("cpu")
