_target_: orchestrator.backends.cusparse.light.Cusparselt
