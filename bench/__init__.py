"""Measures the mesh beside other durable task systems. Run it with `make bench`."""
