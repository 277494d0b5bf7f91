_target_: orchestrator.strategies.merged.Merged
granularity: auto
max_boxes: 512
margin: 0.1
database: true
