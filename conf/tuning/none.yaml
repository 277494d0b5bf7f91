_target_: orchestrator.search.shortlist.Heuristic
