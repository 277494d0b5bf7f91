_target_: orchestrator.masks.patterns.Window
local: 4
