"""Writes a kernel as a folder of source that builds without kernelsweep."""
