_target_: empty_backend.Empty
device_ms: 0
build_kib: 0
