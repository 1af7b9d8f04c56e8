"""Private. Text logs."""
