"""Private. Messages and sockets between monitors."""
