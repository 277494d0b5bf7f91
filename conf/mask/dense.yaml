_target_: orchestrator.masks.patterns.Dense
