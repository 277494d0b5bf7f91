_target_: orchestrator.masks.token_patterns.Neighbourhood
grid: [null, 16]
window: [7, 7]
