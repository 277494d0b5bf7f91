"""cuSPARSE and cuSPARSELt as peers."""
