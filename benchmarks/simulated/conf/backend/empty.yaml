_target_: empty_backend.Empty
device_ms: 0
