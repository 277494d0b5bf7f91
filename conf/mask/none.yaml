_target_: orchestrator.masks.absent.Absent
