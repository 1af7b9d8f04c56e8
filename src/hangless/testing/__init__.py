"""Private. The rank pool."""
