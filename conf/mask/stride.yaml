_target_: orchestrator.masks.stride.Stride
local: 4
global: 1
stride: 4
