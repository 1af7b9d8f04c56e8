"""Private. Fresh ranks from a fork server."""
