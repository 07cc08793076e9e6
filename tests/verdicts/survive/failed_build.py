# verdict: compile_error, build_failed
# says: main.cpp:2:\d+: error: .undeclared. was not declared
from torch.utils.cpp_extension import load_inline

load_inline("broken", "\nint scale() { return undeclared; }", no_implicit_headers=True, verbose=True)
