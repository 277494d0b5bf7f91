_target_: orchestrator.backends.mkl.backend.Mkl
untimed_transpose: false
