"""Search strategies: they propose candidates, take their results and name a winner."""
