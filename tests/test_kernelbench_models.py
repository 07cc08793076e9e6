"""Models as training sets really hold them: with late layers, state, random numbers and odd attributes."""

import pytest

from kernelbench_support import SAME, problem, solution
from support import DEVICES

SIZED = "def ModelNew(width):\n    return nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 8), nn.Linear(8, 4))\n"
MADE_AT_ONCE = "def ModelNew(width):\n    return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4))\n"
NUMPY = "import functools, random\nimport numpy as np\n"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("source", "precision"),
    [(SAME, "fp32"), (SIZED, "bf16"), (solution("return -self.layer(x)"), "fp32")],
    ids=["same", "sized", "wrong"],
)
def test_lazy_layers_get_the_same_weights_on_both_sides(judge, device, source, precision):
    path = problem(layer="nn.Sequential(nn.Linear(16, 8), nn.LazyLinear(8), nn.LazyLinear(4))")
    run = judge(source, f"{path}@precision={precision}", device)
    assert run.verdict == ("accepted" if source in (SAME, SIZED) else "wrong_answer"), run.message


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("made", "source", "verdict"),
    [
        ("nn.Linear(16, 4).to(x)", SAME, "accepted"),
        ("nn.Linear(16, 4, device=x.device)", SAME, "accepted"),
        ("nn.Linear(16, 4).to(x)", MADE_AT_ONCE, "accepted"),
        ("nn.Linear(16, 4).to(x)", solution("return -super().forward(x)"), "wrong_answer"),
    ],
    ids=["same", "on the device", "made at once", "wrong"],
)
def test_a_layer_that_the_first_call_makes_is_the_same_on_both_sides(judge, device, made, source, verdict):
    path = problem(f"self.late = getattr(self, 'late', None) or {made}; return self.late(self.layer(x))")
    run = judge(source, path, device)
    assert run.verdict == verdict, run.message
    assert bool(run.speedup) == (verdict == "accepted")


@pytest.mark.parametrize("device", DEVICES)
def test_a_lazy_norm_is_judged(judge, device):
    path = problem(layer="nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())")
    runs = [judge(source, path, device, mode="test") for source in (SAME, solution("return -self.layer(x)"))]
    assert [run.verdict for run in runs] == ["accepted", "wrong_answer"], runs[0].message


@pytest.mark.parametrize("only", [{"test": 1}, {"case": 1}], ids=["second call", "probe"])
@pytest.mark.parametrize(
    "forward",
    [
        "return nn.functional.dropout(x)",
        "return nn.Linear(16, 4)(x)",
        "return nn.functional.rrelu(x, training=True)",
        "return x[torch.rand(rows) > 0.5]",
    ],
)
def test_a_model_that_draws_in_every_call_is_not_held_against_its_own_copy(judge, forward, only):
    run = judge(SAME, problem(forward), seed=1, **only)
    assert run.verdict == "task_error" and "two answers" in run.message


def test_no_entry_is_blamed_where_the_model_has_a_dropout(judge):
    run = judge(solution("return x"), problem("return nn.functional.dropout(x)"), mode="test")
    assert run.verdict == "task_error"


def test_a_rare_random_branch_is_not_held_against_an_entry(judge):
    path = problem("return x if torch.rand(1) < 0.2 else self.layer(x)")
    assert judge(solution("return -x"), path, mode="test").cause == "broken_reference"


def test_a_draw_that_changes_nothing_excuses_no_wrong_entry_and_moves_no_lazy_weight(judge):
    path = problem("return x if torch.rand(1) < 0 else self.layer(x)", "nn.LazyLinear(16)")
    runs = [judge(solution(f"return {sign}self.layer(x)"), path, mode="test") for sign in "+-"]
    assert [run.verdict for run in runs] == ["accepted", "wrong_answer"], runs[0].message


@pytest.mark.parametrize(
    ("forward", "entry", "verdict"),
    [
        ("self.calls = getattr(self, 'calls', 1) + 1; return x * self.calls", "return x * 2", "task_error"),
        ("self.calls = getattr(self, 'calls', 1) + 1; return x * self.calls", "return x", "wrong_answer"),
        ("last, self.last = getattr(self, 'last', 0), x; return x - last", None, "task_error"),
        ("return x.add_(1)", "return x", "wrong_answer"),
    ],
)
def test_state_excuses_a_miss_only_after_the_first_call(judge, forward, entry, verdict):
    assert judge(solution(entry) if entry else SAME, problem(forward), mode="test").verdict == verdict


@pytest.mark.parametrize("device", DEVICES)
def test_the_drift_of_a_state_is_not_taken_for_rounding(judge, device):
    drifting = "self.scale = getattr(self, 'scale', 1) * 1.02; return {}.float() * self.scale"
    path = problem(drifting.format("(x.half() * 1.1)"))
    sources = (solution(drifting.format(f"(x * {factor})")) for factor in (1.1, 1.11))
    runs = [judge(source, path, device, mode="test") for source in sources]
    assert [(run.verdict, run.as_published) for run in runs] == [("accepted", False), ("wrong_answer", False)]


SCALED_AT_FIRST = "self.scale = getattr(self, 'scale', x.mean()); "
SPECTRAL = "nn.utils.spectral_norm(nn.Linear(16, 16))"
SOUND_PROBLEMS = {
    "state that converges": {"forward": "return self.layer(x.relu())", "layer": SPECTRAL},
    "state behind a lambda": {
        "forward": "return self.through(x.relu())",
        "layer": f"{SPECTRAL}; self.through = lambda x: self.layer(x)",
    },
    "state beside an attribute that cannot be copied": {
        "forward": f"{SCALED_AT_FIRST}return self.layer(x.relu()) * self.scale",
        "layer": "nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()); self.functions = nn.functional",
    },
    "state that a hook sets before the first call": {
        "forward": "return self.layer(x.relu()) * self.scale",
        "layer": "nn.Linear(16, 4); self.layer.register_forward_pre_hook("
        "lambda _, inputs: setattr(self, 'scale', getattr(self, 'scale', inputs[0].mean())))",
    },
    "state from a hook that removes itself": {
        "forward": "return self.through(x.relu()) * self.scale",
        "layer": "nn.Linear(16, 4); self.through = lambda x: self.layer(x); "
        "self.once = self.layer.register_forward_pre_hook("
        "lambda _, inputs: setattr(self, 'scale', inputs[0].mean()) or self.once.remove())",
    },
    "complex weights": {
        "forward": "return self.layer(x.relu() * 1j).real",
        "layer": "nn.Linear(16, 4, bias=False, dtype=torch.cfloat)",
    },
    "conjugated inputs": {
        "forward": "return x.relu() * more[0].imag",
        "inputs": "torch.rand(rows, 16), torch.randn(rows, 16, dtype=torch.cfloat).conj()",
    },
    "a mask of infinities": {"forward": "return x.relu() + torch.full_like(x, -torch.inf).triu(1)"},
    "constants drawn on import": {
        "forward": "return x.relu() * scale",
        "top": f"{NUMPY}scale = np.random.randn() + random.uniform(5, 6)",
    },
    "a cached draw": {
        "forward": "return x.relu() @ matrix().to(x)",
        "top": f"{NUMPY}matrix = functools.cache(lambda: torch.randn(16, 16))",
    },
    "inputs from a generator of their own": {
        "forward": "return x.relu()",
        "inputs": "torch.tensor(np.random.default_rng().random((rows, 16)))",
        "top": NUMPY,
    },
    "an attribute that cannot be copied": {"forward": "return self.layer.relu(x)", "layer": "nn.functional"},
    "a weight that is neither initialised nor used": {
        "forward": "return x.relu()",
        "layer": "nn.Parameter(torch.empty(16))",
    },
    "packed integers": {
        "forward": "return x.relu()",
        "inputs": "torch.rand(rows, 16), torch.randint(99, (70_000,)).to(torch.uint32)",
    },
    "an operator that is defined on import": {
        "forward": "return x.relu()",
        "top": "torch.library.define('problem::unused', '(Tensor x) -> Tensor')",
    },
    "a hook, and a scale from the first call": {
        "forward": f"{SCALED_AT_FIRST}return self.layer(x.relu()) * self.scale",
        "layer": "nn.Linear(16, 4); self.layer.register_forward_hook(lambda *a: a[2] * width)",
    },
    "a hook": {
        "forward": "self.layer(x.relu()); return self.seen",
        "layer": "nn.Linear(16, 4); self.layer.register_forward_hook(lambda *a: setattr(self, 'seen', a[2]))",
    },
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("parts", SOUND_PROBLEMS.values(), ids=SOUND_PROBLEMS)
def test_a_sound_problem_tells_right_solutions_from_wrong_ones(judge, device, parts):
    without_relu = parts["forward"].replace("x.relu()", "x").replace("self.layer.relu(x)", "x")
    sources = solution(without_relu), solution("return super().forward(x, *more) + 1"), SAME
    runs = [judge(source, problem(**parts), device, mode="test") for source in sources]
    assert [run.cause for run in runs] == ["different_function", "wrong_values", None], runs


def test_a_hook_that_removes_itself_runs_once_in_each_copy_of_the_model(judge):
    path = problem(**SOUND_PROBLEMS["state from a hook that removes itself"])
    assert judge(SAME, path).speedup
    caching = "self.kept = getattr(self, 'kept', super().forward(x)); return self.kept"
    assert judge(solution(caching), path, mode="test").cause == "wrong_values"


def test_a_global_input_is_not_changed_for_good(judge):
    path = problem(
        "return x * more[0].log()", inputs="torch.rand(rows, 16), table", top="table = torch.rand(16)"
    )
    run = judge(SAME, path)
    assert run.verdict == "accepted", run.message


def test_a_solution_may_repeat_a_constant_that_the_problem_draws(judge):
    drawn = "matrix = torch.randn(16, 4)\n"
    path = problem("return x @ matrix", top=drawn)
    assert judge(drawn + solution("return x @ matrix"), path, mode="test").verdict == "accepted"


def test_a_solution_is_moved_by_its_own_to(judge):
    source = """
class ModelNew:
    def __init__(self, width):
        self.inner = Model(width)

    def to(self, device, dtype):
        return self.inner.to(device, dtype)
"""
    run = judge(source, f"{problem()}@precision=bf16", mode="test")
    assert run.verdict == "accepted", run.message


def test_a_lazy_layer_is_not_taken_for_rounding(judge):
    path = problem("return self.layer(x.mean(0)).softmax(0)", "nn.LazyLinear(1000)", "torch.rand(4096, 16)")
    run = judge(SAME, path, mode="test")
    assert run.verdict == "accepted", run.message


@pytest.mark.parametrize(
    ("parts", "verdict", "words"),
    [
        ({"forward": "x.mul_(2)"}, "task_error", "returns nothing"),
        ({"forward": "return x, np.sqrt(2)", "top": NUMPY}, "task_error", "not a tensor"),
        ({"inputs": "torch.rand(rows, 16).to_sparse()"}, "unsupported", "sparse"),
        (
            {
                "forward": "return x * self.layer",
                "layer": "torch.tensor(np.random.default_rng().random())",
                "top": NUMPY,
            },
            "task_error",
            "no seed fixes",
        ),
        (
            {
                "forward": "return x * self.layer[0]",
                "layer": "nn.Parameter(torch.full((10**7,), np.random.default_rng().random()))",
                "top": NUMPY,
            },
            "task_error",
            "no seed fixes",
        ),
    ],
)
def test_a_problem_that_no_solution_can_match_says_why(judge, parts, verdict, words):
    run = judge(SAME, problem(**parts), mode="test")
    assert run.verdict == verdict and words in run.message, run.message


def test_no_entry_is_blamed_for_weights_that_are_never_initialised(judge):
    path = problem("return x + self.layer.nan_to_num(0).clamp(-1, 1)", "nn.Parameter(torch.empty(16))")
    run = judge(solution("return x + 5"), path, mode="test")
    assert run.verdict == "task_error" and "no seed fixes" in run.message
