_target_: orchestrator.masks.causal.Causal
offset: 0
