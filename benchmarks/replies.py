"""How long it takes to find the code in the longest replies, or to refuse them.

python benchmarks/replies.py
"""

import time

from kernelcup import InputError
from kernelcup.formats.replies import MAX_REPLY_CHARACTERS, code_in

CODE = "import torch\n\ndef custom_kernel(data):\n    return data\n"
# A model that has lost its way repeats one piece until its tokens run out.
PIECES = ("~", "`", " ", "```\n", "So it is.\n", "x = 1\nSo.\n", "<code> ")
HUGE_F_STRING = f"{CODE}f'{'{a}' * 120_000}'\n"


def main() -> None:
    opening = f"```python\n{CODE}```\nimport it\n"
    room = MAX_REPLY_CHARACTERS - len(opening)
    replies = {f"{piece!r}, repeated": opening + piece * (room // len(piece)) for piece in PIECES}
    replies["A huge f-string"] = HUGE_F_STRING
    replies["The same in the reasoning"] = f"{HUGE_F_STRING}</think>{CODE}"
    print("| Reply | Outcome | Time |")
    for name, reply in replies.items():
        started = time.perf_counter()
        try:
            outcome = "found" if code_in(reply) == CODE else "found other code"
        except InputError:
            outcome = "refused"
        print(f"| {name} | {outcome} | {time.perf_counter() - started:.2f} s |")


if __name__ == "__main__":
    main()
