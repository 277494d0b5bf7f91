_target_: orchestrator.masks.longformer.Longformer
local: 4
global: 1
dilation: 1
