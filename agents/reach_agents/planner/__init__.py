"""An ordinary agent that has a language model plan chains and repair arguments."""
