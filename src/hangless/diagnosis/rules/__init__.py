"""Private. One kind of fault each."""
