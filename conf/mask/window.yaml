_target_: orchestrator.masks.window.Window
local: 4
