"""One point: driving its search, and scheduling the jobs that generate, compile and measure."""
