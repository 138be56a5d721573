"""Names that mean something to the mesh itself."""

# The provider of every chain. No token can have this subject, since `*` is only for patterns.
CHAIN_AGENT = "*chain*"
