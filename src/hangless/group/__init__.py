"""Private. A group's life, its Work handles, and the watchdog."""
