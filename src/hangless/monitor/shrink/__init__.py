"""Private. Decides who is in a group after a shrink.

Read `_arbiter.py` first: it makes the decision. `_waiters.py` holds this host's ranks while they wait for
it, and `_relay.py` carries their requests to the arbiter in a job on several hosts.

What always holds here:
- A group has one arbiter: the monitor on the host of its first member. No other takes its place, so that
  a partition cannot yield two groups.
- A decision is final. A restarted monitor finds it in the ledgers.
"""
