_target_: orchestrator.planning.planners.Bitmap
