_target_: orchestrator.planning.planners.Csr
