_target_: orchestrator.search.heuristic.Heuristic
