_target_: orchestrator.masks.patterns.Causal
offset: 0
