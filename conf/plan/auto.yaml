_target_: orchestrator.search.plans.auto.Auto
boxes: auto
max_boxes: 64
