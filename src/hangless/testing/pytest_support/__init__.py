"""Private. Both sides of the `ranks` marker."""
