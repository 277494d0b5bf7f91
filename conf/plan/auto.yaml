_target_: orchestrator.strategies.auto.Auto
boxes: auto
max_boxes: 64
