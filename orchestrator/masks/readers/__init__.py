"""Readers of mask files. They raise `UsageError`, and never unpickle."""
