"""`op=custom`: a kernel of the user's, from a file or from `orchestrator.tune`."""
