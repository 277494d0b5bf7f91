_target_: orchestrator.search.plans.Cubes
granularity: auto
max_boxes: 512
