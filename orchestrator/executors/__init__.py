"""Where jobs run: in supervised child processes, on this machine or on the nodes of a cluster."""
