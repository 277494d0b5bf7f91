"""One module an op, which chooses among and fills in the TVMScript templates beside it."""
