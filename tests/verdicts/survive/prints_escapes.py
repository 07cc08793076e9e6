# verdict: runtime_error, exception
# says: \[/bold\]
import os


def custom_kernel(data):
    os.write(1, b"\xff\xfe \x1b[2J\x1b]0;title\x07 [/red]\n")
    raise ValueError("\x1b[31m [/bold] \udcff")
