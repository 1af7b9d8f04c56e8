"""Private. Reads this host's ledgers, processes and stacks."""
