_target_: orchestrator.backends.cudnn.backend.Cudnn
