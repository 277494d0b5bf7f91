_target_: orchestrator.strategies.cubes.Cubes
granularity: auto
max_boxes: 512
