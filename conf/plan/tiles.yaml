_target_: orchestrator.planning.planners.Tiles
rows: null
columns: null
reorder: auto
split: auto
