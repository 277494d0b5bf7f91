_target_: orchestrator.masks.patterns.Absent
