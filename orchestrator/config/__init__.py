"""Where Hydra stops: configs become typed records here, once."""
