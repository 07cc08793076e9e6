description: Copy one number. The entries wait on the GPU's own timer, for the case's length, as they do.
ranking_by: geom
benchmarks:
  - {length_us: 2}
  - {length_us: 10}
  - {length_us: 100}
  - {length_us: 1000}
