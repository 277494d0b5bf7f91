_target_: orchestrator.masks.document.Document
lengths: null
count: 4
seed: 0
causal: false
