_target_: orchestrator.planning.planners.Dense
