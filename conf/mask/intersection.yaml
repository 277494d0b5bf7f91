defaults:
  - /mask@a: stride
  - /mask@b: causal

_target_: orchestrator.masks.compound.Intersection
