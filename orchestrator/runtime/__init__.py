"""Loads and launches a build. The harness times this code, and `load` returns it."""
