"""Private. Runs the diagnosis and delivers what it finds."""
