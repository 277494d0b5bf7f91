_target_: orchestrator.masks.patterns.Document
lengths: null
count: 4
seed: 0
causal: false
