defaults:
  - /mask@a: window
  - /mask@b: stride

_target_: orchestrator.masks.compound.PerHead
