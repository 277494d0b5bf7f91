"""Two sweeps side by side: which points got faster or slower, and what else differs."""
