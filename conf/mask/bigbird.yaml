_target_: orchestrator.masks.patterns.BigBird
local: 2
global: 2
random: 3
seed: 0
per_head: false
