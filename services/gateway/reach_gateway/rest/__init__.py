"""The HTTP/JSON API: a table of RPCs, and the few endpoints that are more than one."""
