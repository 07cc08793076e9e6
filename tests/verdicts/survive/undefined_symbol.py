# verdict: compile_error, build_failed
# says: undefined symbol: missing::helper\(int\)
from torch.utils.cpp_extension import load_inline

SOURCE = "namespace missing { int helper(int); }\nint value = missing::helper(1);"
load_inline("unlinked", SOURCE, no_implicit_headers=True)
