_target_: orchestrator.search.full.Full
strategy: auto
trials: null
seconds: null
seed: 0
finalists: 5
