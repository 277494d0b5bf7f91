# Tiles are the only sparse plan, and never compute more than the dense one.
_target_: orchestrator.planning.planners.Tiles
