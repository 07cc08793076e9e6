description: |
  RMSNorm over rows of 2048 bf16 values.

  data = (hidden_states, weight), bf16 [batch_size, 2048] and [2048]. The output is bf16, rounded once:

    output = x * rsqrt(mean(x * x) + 1e-6) * weight

  rtol = atol = 1e-2, and the dtype must match. The entry point is custom_kernel(data) or
  run(hidden_states, weight).

ranking_by: geom

tests:
  - {batch_size: 1}
  - {batch_size: 6}
  - {batch_size: 34}
  - {batch_size: 64}
  - {batch_size: 79}
  - {batch_size: 12383}
  - {batch_size: 16254}

benchmarks:
  - {batch_size: 1}
  - {batch_size: 6}
  - {batch_size: 34}
  - {batch_size: 64}
  - {batch_size: 79}
  - {batch_size: 12383}
  - {batch_size: 16254}

cpu_tests:
  - {batch_size: 1}
  - {batch_size: 6}
  - {batch_size: 34}

cpu_benchmarks:
  - {batch_size: 7}
  - {batch_size: 64}
