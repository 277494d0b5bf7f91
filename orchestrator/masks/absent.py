from orchestrator.masks.dense import Dense


class Absent(Dense):
    """No mask. An op leaves it out of its problem; as a part of another mask it keeps all."""
