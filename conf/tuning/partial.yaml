_target_: orchestrator.tuning.shortlist.Shortlist
finalists: 3
