"""Private. Warm ranks that take steps together."""
