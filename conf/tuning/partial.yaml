_target_: orchestrator.search.shortlist.Shortlist
finalists: 3
