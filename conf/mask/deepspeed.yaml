_target_: orchestrator.masks.deepspeed.DeepSpeed
path: ???
seed: 0
