"""The shipped templates, and for each family of ops the module that fills them in."""
