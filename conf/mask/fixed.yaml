_target_: orchestrator.masks.patterns.Fixed
local: 4
global: 1
