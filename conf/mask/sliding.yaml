_target_: orchestrator.masks.token_patterns.Sliding
window: 128
sinks: 4
causal: true
