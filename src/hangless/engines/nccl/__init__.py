"""Private. CUDA calls, followed by their events."""
