defaults:
  - /mask@a: window
  - /mask@b: random

_target_: orchestrator.masks.compound.Union
