"""Values of the `plan` key that take a search: they decide which planners compete."""
