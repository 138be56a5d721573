"""Scripts that the Makefile and the tests use."""
