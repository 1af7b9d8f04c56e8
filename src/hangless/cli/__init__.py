"""Private. The commands."""
