"""The dense library of each device."""
