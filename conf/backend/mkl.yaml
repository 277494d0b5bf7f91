_target_: orchestrator.backends.mkl.backend.Mkl
