_target_: tests.faulty.Logged
log: ???
