"""What every service shares: settings, identity, start-up, metrics and SQL."""
