_target_: orchestrator.search.plans.Auto
boxes: auto
max_boxes: 64
