_target_: orchestrator.masks.patterns.Longformer
local: 4
global: 1
dilation: 1
