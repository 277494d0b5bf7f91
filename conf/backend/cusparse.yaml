_target_: orchestrator.backends.cusparse.backend.Cusparse
untimed_transpose: false
