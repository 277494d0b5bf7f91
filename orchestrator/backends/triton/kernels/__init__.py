"""Each file is a kernel that stands alone. The back end reads it as text."""
