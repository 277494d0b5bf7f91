_target_: orchestrator.search.plans.Merged
granularity: auto
max_boxes: 512
margin: 0.1
database: true
