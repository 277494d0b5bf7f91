_target_: orchestrator.search.plans.boxes.Cubes
granularity: auto
max_boxes: 512
