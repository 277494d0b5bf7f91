# docs/configuration.md explains every key.
defaults:
  - _self_
  - mask: stride
  - mask@weight_mask: null
  - mask@input_mask: null
  - backend: tvm
  - op: sddmm  # After the groups whose defaults an op may change.
  - plan: auto
  - tuning: none
  - cluster: local
  - override hydra/sweeper: kernelsweep
  - override hydra/launcher: kernelsweep
  - override hydra/help: kernelsweep
  - override hydra/job_logging: none

seq_len: 256
batch: 1
heads: 8
head_dim: 64
block: 16

device: auto
device_model: null
rocm_arch: gfx90a
dtype: auto
baseline: library
roofline: false

measure:
  precision: 0.02
  min_samples: 15
  min_time: 0.2
  max_time: 2.0
  l2: cold
  timer: auto
  threads: null
  seed: 0

timeout:
  generate: 300
  compile: 300
  measure: 300

sweep:
  zip: []
  named: null
  where: []
  search:
    trials: null
    minimize: null
    maximize: null
    parallel: 4
    seed: 0
  seconds: null
  dry_run: false
  kernels: false
  max_points: 100000

cache: use
workdir: .
mlflow_experiment: kernelsweep

hydra:
  job:
    name: kernelsweep
