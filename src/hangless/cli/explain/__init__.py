"""Private. `hangless explain`."""
