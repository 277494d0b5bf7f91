"""Plans attention on the host. choice.py picks a plan, and tables.py says what a kernel reads."""
