"""The wire contract: generated stubs and what both ends of a connection share."""
