# verdict: compile_error, import_failed
# says: missing_module.py", line 3.*No module named 'kernels_of_mine'
import kernels_of_mine

custom_kernel = kernels_of_mine.blend
