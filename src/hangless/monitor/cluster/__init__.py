"""Private. One diagnosis for several hosts."""
