_target_: orchestrator.masks.dense.Dense
