description: |
  An fp16 matrix product with N = 128 and K = 2048.

  data = (A, B), fp16 [M, 2048] and [128, 2048]. The output is fp16 A @ B.T.

  rtol = atol = 1e-2, and the dtype must match. The entry point is custom_kernel(data) or run(A, B).

ranking_by: geom

tests:
  - {M: 1}
  - {M: 5}
  - {M: 17}
  - {M: 64}
  - {M: 172}
  - {M: 952}
  - {M: 8828}
  - {M: 16294}

benchmarks:
  - {M: 1}
  - {M: 2}
  - {M: 4}
  - {M: 5}
  - {M: 6}
  - {M: 8}
  - {M: 16}
  - {M: 17}
  - {M: 25}
  - {M: 32}
  - {M: 34}
  - {M: 63}
  - {M: 64}
  - {M: 93}
  - {M: 128}
  - {M: 172}
  - {M: 289}
  - {M: 492}
  - {M: 952}
  - {M: 8828}
  - {M: 11006}
  - {M: 12251}
  - {M: 12853}
  - {M: 14915}
  - {M: 16294}

cpu_tests:
  - {M: 1}
  - {M: 16}
  - {M: 34}

cpu_benchmarks:
  - {M: 5}
  - {M: 32}
