app_name: kernelsweep
header: ""
footer: ""
template: |
  kernelsweep generates, compiles, checks and times kernels, and logs them to MLflow.

    kernelsweep seq_len=512 mask=fixed          one point
    kernelsweep -m seq_len=128,256,512          a sweep: lists, range(...) and glob(*)
    kernelsweep +experiment=sparsity_curve      a named sweep
    kernelsweep op=custom op.path=kernel.py     your own C, CUDA or Triton kernel
    kernelsweep op=expr op.path=expression.py   your own tensor expression
    kernelsweep -m ... --dry-run                count the new and the cached points
    kernelsweep status [SWEEP]                  how far a sweep has got, and when it will end
    kernelsweep ui                              MLflow, at the latest sweep
    kernelsweep report [SWEEP]                  its curves, as a page and as figures
    kernelsweep compare A B                     which points got slower or faster
    kernelsweep export RUN --to c               a winner for C, torch or TensorFlow
    kernelsweep cache [prune]                   show the cache, or prune it
    kernelsweep node [--head] HOST:PORT         run one node of a cluster
    kernelsweep doctor                          what works on this machine
    kernelsweep --cfg job                       show the config and stop

  In a checkout, python run.py does the same. --hydra-help lists Hydra's own flags.

  == Groups (group=option) ==

  $APP_CONFIG_GROUPS
  == Keys (key=value) ==

  weight_mask, input_mask: any mask, for op=masked_matmul
  device:   auto, cpu, cuda, rocm
  dtype:    auto, float32, float16, bfloat16
  baseline: library, own
  cache:    use, refresh, retry

  == This config ==

  $CONFIG
