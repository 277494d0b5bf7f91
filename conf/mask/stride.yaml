_target_: orchestrator.masks.patterns.Stride
local: 4
global: 1
stride: 4
