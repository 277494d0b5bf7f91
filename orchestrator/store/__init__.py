"""Builds, measurements and verdicts, by content."""
