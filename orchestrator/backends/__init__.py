"""Back ends: each turns a problem into source, source into a build, a build into a call."""
