"""Private. Played faults, for `demo` and `bench faults`."""
