_target_: orchestrator.masks.random.Random
sparsity: 0.9
seed: 0
per_head: false
