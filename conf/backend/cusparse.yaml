_target_: orchestrator.backends.cusparse.backend.Cusparse
