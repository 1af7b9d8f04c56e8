"""Private. `hangless bench`."""
