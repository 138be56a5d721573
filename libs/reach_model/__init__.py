"""Documents, manifests, conditions and access decisions. Pure: no sockets and no clock."""
