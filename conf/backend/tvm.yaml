_target_: orchestrator.backends.tvm.backend.Tvm
