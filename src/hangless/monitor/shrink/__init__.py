"""Private. Decides who is in a group after a shrink."""
