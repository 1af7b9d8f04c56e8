"""Private. `hangless offenders`: the hosts that were at fault, from the events of many jobs."""
