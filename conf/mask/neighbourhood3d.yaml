_target_: orchestrator.masks.token_patterns.Neighbourhood
grid: [null, 8, 8]
window: [3, 5, 5]
