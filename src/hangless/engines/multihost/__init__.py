"""Private. CPU tensors between hosts, over Gloo's sends and receives."""
