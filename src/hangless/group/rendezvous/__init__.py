"""Private. How a group's ranks find each other, when it is created and after a shrink.

Read `_formation.py` first.

What always holds here:
- Ranks on one host meet through a local socket, and need no store.
- While a group forms, whatever may block for good, as the store and Gloo may, runs on a background thread.
- Every wait ends when the group gets a verdict or is closed.
"""
