_target_: orchestrator.backends.triton.backend.Triton
interpret: false
