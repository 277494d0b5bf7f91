_target_: orchestrator.masks.patterns.NOfM
n: 2
m: 4
seed: 0
