_target_: tests.e2e.scripted.Scripted
fault: none
faulty: tiles
compile_ms: 0
device_ms: 0
build_kib: 0
