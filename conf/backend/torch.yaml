_target_: orchestrator.backends.torch.backend.Torch
