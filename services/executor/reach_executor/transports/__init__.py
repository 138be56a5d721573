"""The three ways of reaching an agent. Each reports to the engine and decides nothing."""
