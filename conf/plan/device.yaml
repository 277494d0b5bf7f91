_target_: orchestrator.planning.planners.OnDevice
form: auto
