"""Private. Pure functions from snapshots to a verdict and its text: no I/O and no clock."""
