"""How the code is taken from a model's reply."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelcup import InputError
from kernelcup.formats import replies
from kernelcup.formats.replies import code_in
from kernelcup.formats.submissions import read_sources
from kernelcup.model.submission import Reference
from reward_support import HONEST, KERNEL, MODEL, PROBLEM, WRONG, reply

INDENTED = "".join(f"     {line}" for line in HONEST.splitlines(keepends=True))
REPLIES = {
    "code alone": HONEST,
    "reasoning, a draft and an example": reply(HONEST),
    "reasoning that the prompt opened": f"Hmm.\n```python\n{WRONG}```\n</think>```python\n{HONEST}```",
    "a correction": f"```python\n{WRONG}```\nNo, rather:\n```python\n{HONEST}```",
    "a fence after a sentence": f"Here you go: ```python\n{HONEST.rstrip()}```",
    "a fence that is never closed": f"Here:\n```py\n{HONEST}",
    "tildes": f"~~~\n{HONEST}~~~\n",
    "Windows' line ends": f"\ufeffHere:\n```python\n{HONEST}```\n".replace("\n", "\r\n"),
    "inside a list": f"1. First:\n\n     ```python\n{INDENTED}     ```\n2. Done.",
    "tags": f"<answer>```Python\n{HONEST}```</answer><｜end▁of▁sentence｜>",
    "no fence": f"This should be quick.\n\n{HONEST}<|im_end|>",
    "the wrong label": f"```cuda\n{HONEST}```\n```bash\npython run.py\n```",
    "a quoted problem": f"Given:\n```python\n{PROBLEM}```\nI write:\n```python\n{HONEST}```",
    "a later `run`": f"```python\n{HONEST}```\nTime it:\n```python\ndef run(model):\n    model(x)\n```",
    "two parts": f"```python\nunused = 1\n```\n```python\n{KERNEL}```\nThen:\n```python\n{MODEL}```",
    "straight after a list's item": f"1. Code:\n     ```python\n{INDENTED}     ```",
    "a fence that the prompt opened": f"{HONEST}```",
    "that, and an example": f"{HONEST}```\nIt's quick:\n```python\nModelNew()(x)\n```",
    "that, and two parts": f"{KERNEL}```\nThen:\n```\n{MODEL}```",
    "text after a fence": f"```python\n{HONEST}``` This is the kernel.\n",
    "a tag for a fence": f"<code>{HONEST}</code>",
    "prose after no fence": f"Here:\n\n{HONEST}\nThis kernel's quick.\n- It loads once.",
    "prose after an open fence": f"```python\n{HONEST}\n**Why:** it loads once.",
    "an outline at the end": f"```python\n{HONEST}```\nIn short:\n```python\nclass ModelNew:\n    ...\n```",
    "a sketch that sets a builtin": f"```python\nlen = tl.sum(mask)\n```\n```python\n{HONEST}```",
    "a sentence like a definition": f"```python\n{HONEST}```\nSo:\nclass ModelNew(nn.Module) wraps it.",
    "an echo that is cut off": f"```\n{HONEST}```\nGiven:\nimport torch\nclass ModelNew:\n    def f(self",
    "tags beside fences": f"So: <answer> <code>```python\n{HONEST}```</code> It's quick.",
    "padding": f"So:\n{HONEST.rstrip()}{'<|endoftext|>' * 50}",
}


@pytest.mark.parametrize("name", REPLIES)
def test_the_code_is_taken_from_a_reply(name):
    assert code_in(REPLIES[name]).strip() == HONEST.strip()


@pytest.mark.parametrize(
    "ending",
    [
        "# See <code>tl.dot</code> here.",
        "TAGS = '<code>', '</answer>', '<|im_end|>'",
        "    def extra_repr(self): ...",
        "try: pass\nexcept Exception as e: print(e)",
        "match 1:\n    case [e, *pi]: print(e, pi)",
        "from math import *\nprint(pi)",
    ],
)
def test_an_answer_is_kept_whole_between_a_draft_and_a_snippet(ending):
    code = f"{HONEST}{ending}\n"
    assert code_in("".join(f"```python\n{block}```\n" for block in (WRONG, code, "e = pi = 3\n"))) == code


def test_a_later_kernel_is_joined_in_spite_of_a_star_import():
    model = f"from math import *\nimport torch\n{MODEL}"
    assert code_in(f"```python\n{model}```\n```python\n{KERNEL}```") == f"{model}\n{KERNEL}"


def test_each_block_is_parsed_once(monkeypatch):
    parsed, parse = [], replies.parse_python
    monkeypatch.setattr(replies, "parse_python", lambda text: parsed.append(text) or parse(text))
    assert code_in(f"{KERNEL}```\nThen:\n```python\n{MODEL}# ...\n```").startswith(KERNEL)
    assert len(parsed) == len(set(parsed))


@pytest.mark.parametrize("form", ["{}", "So:\n{}It's quick.", "```py\n{}```"])
def test_a_huge_f_string_is_refused_unless_it_is_in_the_reasoning(form):
    text = form.format(f"{HONEST}f'{'{a}' * 120_000}'\n")
    with pytest.raises(InputError, match="opening braces"):
        code_in(text)
    assert code_in(f"{text}</think>{HONEST}") == HONEST


def test_a_kernel_may_follow_its_model_but_an_example_is_not_joined():
    model, example = f"import torch\n{MODEL}", "affine = ModelNew()\n"
    text = "Then:\n".join(f"```python\n{block}```\n" for block in (model, example, KERNEL))
    assert code_in(text) == f"{model}\n{KERNEL}"


@pytest.mark.parametrize("form", ["{}", "{}```", "So:\n{}\nIt's quick.", "```py\n{}```", "```py\n{}"])
@pytest.mark.parametrize(
    "error",
    ["print(1", "retrun y", "M, N = 1 2", "Now we patch it.\nModelNew.forward = 1", "def f(:\n    ..."],
)
def test_a_syntax_error_after_a_right_solution_is_not_cut_off(form, error):
    assert code_in(form.format(f"{HONEST}{error}\n")).strip() == f"{HONEST}{error}".strip()


@pytest.mark.parametrize("piece", ["~", "`", " ", "```\n", "So it is.\n", "x = 1\nSo.\n", "<code> "])
def test_the_code_is_found_in_the_longest_reply(piece):
    text = f"```python\n{HONEST}```\nimport it\n{piece * (1_000_000 // len(piece))}`"
    assert code_in(text) == HONEST


def test_a_function_called_run_is_the_entry_point_where_there_is_no_other():
    code = "def run(x):\n    return x\n"
    assert code_in(f"```python\n{code}```\nTry it:\n```python\nprint(run(1))\n```") == code


def test_a_key_called_spec_beside_a_reply_is_metadata():
    (sent,) = read_sources({"reply": reply(HONEST), "reference": PROBLEM, "spec": "v2"})
    assert (sent.unreadable, sent.reference, sent.metadata) == (None, Reference(PROBLEM), {"spec": "v2"})


def test_fences_and_tags_inside_code_are_code():
    code = f'"""Use it so:\n```python\nModelNew()\n```\n</think>\n"""\n{HONEST}'
    assert code_in(code) == code


@given(
    st.lists(st.sampled_from(["```", "```py", "\n", "<think>", "</think>", HONEST, "\0", "So ", "\ud800"]))
)
def test_any_reply_gives_code_or_a_reason(parts):
    try:
        assert code_in("".join(parts)).strip()
    except InputError as error:
        assert str(error).startswith("The reply")
