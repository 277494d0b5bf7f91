_target_: orchestrator.backends.flash.backend.Flash
