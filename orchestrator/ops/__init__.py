"""Ops: what is computed, apart from how."""
