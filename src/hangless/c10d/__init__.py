"""Private. What torch calls."""

NAME = "hangless"
"""The backend's name, as `init_process_group` takes it."""
