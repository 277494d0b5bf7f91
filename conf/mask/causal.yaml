_target_: orchestrator.masks.token_patterns.Causal
offset: 0
