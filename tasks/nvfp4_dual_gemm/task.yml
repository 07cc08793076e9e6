description: |
  Two block-scaled FP4 matrix products, joined by a SiLU gate.

  data = (a, b1, b2, sfa, sfb1, sfb2, sfa_permuted, sfb1_permuted, sfb2_permuted, c). For each of l batches,
  with fp32 accumulation and an fp16 result [m, n, l]:

    output = silu(A @ B1.T) * (A @ B2.T)

  a [m, k/2, l] and b1, b2 [n, k/2, l] hold two E2M1 values a byte, the lower index in the low nibble.
  sfa, sfb1 and sfb2 [rows, k/16, l] hold one E4M3 scale for every 16 values. All are stored batch first.
  The permuted scales are the same values in the blocked layout that torch._scaled_mm takes. c is a buffer
  that a submission may fill and return. m and n are multiples of 128, and k of 256.

  rtol = atol = 1e-3.

ranking_by: geom

tests:
  - {m: 1536, n: 512, k: 7168, l: 1}
  - {m: 256, n: 512, k: 256, l: 1}
  - {m: 3072, n: 1024, k: 1536, l: 1}
  - {m: 7168, n: 1024, k: 256, l: 1}
  - {m: 7168, n: 2304, k: 2048, l: 1}
  - {m: 4608, n: 384, k: 7168, l: 1}
  - {m: 7168, n: 384, k: 2304, l: 1}
  - {m: 512, n: 768, k: 7168, l: 1}
  - {m: 4096, n: 768, k: 512, l: 1}
  - {m: 256, n: 384, k: 512, l: 2}

benchmarks:
  - {m: 256, n: 4096, k: 7168, l: 1}
  - {m: 512, n: 4096, k: 7168, l: 1}
  - {m: 256, n: 3072, k: 4096, l: 1}
  - {m: 512, n: 3072, k: 7168, l: 1}

cpu_tests:
  - {m: 128, n: 128, k: 256, l: 1}
  - {m: 128, n: 384, k: 256, l: 1}
  - {m: 128, n: 128, k: 512, l: 2}

cpu_benchmarks:
  - {m: 128, n: 128, k: 512, l: 1}
  - {m: 256, n: 128, k: 256, l: 1}
