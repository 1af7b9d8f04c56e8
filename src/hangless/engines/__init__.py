"""Private. What moves the bytes."""
