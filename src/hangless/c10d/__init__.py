"""Private. What torch calls."""
