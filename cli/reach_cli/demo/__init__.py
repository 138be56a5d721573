"""The story that `reach demo` tells, and the agent and data that it uses."""
