"""Private. `hangless status`."""
