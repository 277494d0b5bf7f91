_target_: orchestrator.planning.planners.Tiles
