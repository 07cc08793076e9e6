description: |
  AlphaFold's outgoing triangle multiplicative update, forward only.

  data = (x, mask, weights, config), with x fp32 [bs, seqlen, seqlen, dim] and mask [bs, seqlen, seqlen]
  (fp32 ones with nomask, otherwise int64 zeros and ones). With z = LayerNorm(x):

    L = (z @ left_proj.T) * mask * sigmoid(z @ left_gate.T), and R likewise
    T[b, i, j, d] = sum over k of L[b, i, k, d] * R[b, j, k, d]
    output = (LayerNorm(T) * sigmoid(z @ out_gate.T)) @ to_out.T

  The output is shaped like x, in any floating dtype. rtol = atol = 2e-2.

ranking_by: geom

tests:
  - {seqlen: 32, bs: 1, dim: 128, hiddendim: 128, nomask: true, distribution: normal}
  - {seqlen: 32, bs: 1, dim: 128, hiddendim: 128, nomask: false, distribution: normal}
  - {seqlen: 64, bs: 2, dim: 256, hiddendim: 128, nomask: true, distribution: normal}
  - {seqlen: 64, bs: 2, dim: 256, hiddendim: 128, nomask: false, distribution: normal}
  - {seqlen: 128, bs: 1, dim: 768, hiddendim: 128, nomask: true, distribution: normal}
  - {seqlen: 256, bs: 1, dim: 128, hiddendim: 128, nomask: true, distribution: normal}
  - {seqlen: 256, bs: 1, dim: 128, hiddendim: 128, nomask: false, distribution: normal}
  - {seqlen: 768, bs: 2, dim: 128, hiddendim: 128, nomask: true, distribution: normal}
  - {seqlen: 1024, bs: 1, dim: 384, hiddendim: 128, nomask: false, distribution: normal}
  - {seqlen: 1024, bs: 1, dim: 768, hiddendim: 128, nomask: true, distribution: normal}
  - {seqlen: 1024, bs: 1, dim: 768, hiddendim: 128, nomask: false, distribution: normal}
  - {seqlen: 32, bs: 1, dim: 128, hiddendim: 128, nomask: true, distribution: cauchy}
  - {seqlen: 64, bs: 2, dim: 256, hiddendim: 128, nomask: true, distribution: cauchy}
  - {seqlen: 128, bs: 1, dim: 768, hiddendim: 128, nomask: true, distribution: cauchy}
  - {seqlen: 256, bs: 1, dim: 128, hiddendim: 128, nomask: true, distribution: cauchy}
  - {seqlen: 768, bs: 2, dim: 128, hiddendim: 128, nomask: true, distribution: cauchy}
  - {seqlen: 1024, bs: 1, dim: 384, hiddendim: 128, nomask: false, distribution: cauchy}
  - {seqlen: 1024, bs: 1, dim: 768, hiddendim: 128, nomask: false, distribution: cauchy}

benchmarks:
  - {seqlen: 256, bs: 2, dim: 128, hiddendim: 128, nomask: true, distribution: normal}
  - {seqlen: 768, bs: 1, dim: 128, hiddendim: 128, nomask: true, distribution: cauchy}
  - {seqlen: 256, bs: 2, dim: 384, hiddendim: 128, nomask: false, distribution: normal}
  - {seqlen: 512, bs: 1, dim: 128, hiddendim: 128, nomask: true, distribution: normal}
  - {seqlen: 1024, bs: 1, dim: 128, hiddendim: 128, nomask: true, distribution: cauchy}
  - {seqlen: 768, bs: 1, dim: 384, hiddendim: 128, nomask: false, distribution: normal}
  - {seqlen: 1024, bs: 1, dim: 384, hiddendim: 128, nomask: true, distribution: normal}

cpu_tests:
  - {seqlen: 8, bs: 1, dim: 128, hiddendim: 128, nomask: true, distribution: normal}
  - {seqlen: 8, bs: 2, dim: 128, hiddendim: 128, nomask: false, distribution: normal}
  - {seqlen: 8, bs: 1, dim: 256, hiddendim: 128, nomask: true, distribution: cauchy}
  - {seqlen: 11, bs: 1, dim: 384, hiddendim: 128, nomask: false, distribution: cauchy}

cpu_benchmarks:
  - {seqlen: 16, bs: 1, dim: 128, hiddendim: 128, nomask: true, distribution: normal}
  - {seqlen: 12, bs: 1, dim: 256, hiddendim: 128, nomask: false, distribution: normal}
