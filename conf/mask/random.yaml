_target_: orchestrator.masks.patterns.Random
sparsity: 0.9
seed: 0
per_head: false
