_target_: orchestrator.masks.token_patterns.Dilated
window: 128
dilation: 4
causal: false
