"""The subcommands. `kernelsweep NAME` calls `main` in the module of that name."""
