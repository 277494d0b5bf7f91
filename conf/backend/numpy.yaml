_target_: orchestrator.backends.numpy.backend.Numpy
