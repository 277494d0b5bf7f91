_target_: orchestrator.tuning.heuristic.Heuristic
