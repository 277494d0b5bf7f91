"""The one harness that checks and times every kernel and every baseline."""
