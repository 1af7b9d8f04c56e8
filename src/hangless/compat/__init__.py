"""Private. Every call into a private or version-bound torch API, behind plain functions."""
