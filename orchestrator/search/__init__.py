"""Searches over a kernel's parameters. They propose candidates, and name a winner."""
