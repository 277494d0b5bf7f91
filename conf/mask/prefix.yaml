_target_: orchestrator.masks.token_patterns.Prefix
length: 64
