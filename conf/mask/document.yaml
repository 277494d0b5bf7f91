_target_: orchestrator.masks.token_patterns.Document
lengths: null
count: 4
seed: 0
causal: false
