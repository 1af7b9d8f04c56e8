"""Private. The process that watches a host's ranks from outside. It never imports torch."""
