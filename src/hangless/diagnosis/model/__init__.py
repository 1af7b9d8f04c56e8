"""Private. Who waits for whom, and who is to blame."""
