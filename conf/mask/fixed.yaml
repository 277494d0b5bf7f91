_target_: orchestrator.masks.fixed.Fixed
local: 4
global: 1
