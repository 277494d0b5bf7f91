"""cuDNN's attention as a peer."""
