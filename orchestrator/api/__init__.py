"""The Python entries: `sweep`, `tuned`, `tune_expression`, `load` and `results`."""
