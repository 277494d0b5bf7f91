_target_: orchestrator.search.plans.cubes.Cubes
granularity: auto
max_boxes: 512
