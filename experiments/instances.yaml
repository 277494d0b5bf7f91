# @package _global_
# Compares the instances of a user's own template. Run it in a checkout.
defaults:
  - override /op: matmul
  - override /backend: template
  - override /tuning: full

device: cpu
backend:
  path: examples/instances/matmul.cpp.j2
  includes: [examples/instances/include]
  flags: [-funroll-loops]
  instances:
    - TiledGemm<4, 16>
    - TiledGemm<8, 8>
    - TiledGemm<2, 32>
    - TiledGemm<6, 16>
