"""Private. The monitor: a process on each host that watches that host's ranks from outside.

A rank that hangs cannot report on itself. So it only writes down what it does, in its ledger. The
monitor reads the ledgers, sees processes end, runs the diagnosis, and sends the verdict to the ranks.

Read `_server.py` first, which is the loop, and then `_single_host.py`. `_protocol.py` has the messages
between ranks and their monitor. Each sub-package imports only from those before it here: `net`, `local`,
`verdicts`, `shrink`, `status`, `idle`, `cluster`.

What always holds here:
- A monitor never imports torch, and on one host it never imports ZeroMQ.
- One thread runs the loop, and it never waits for a rank or for another monitor. Only stacks and
  signs of motion are collected on other threads.
- A monitor may be lost at any moment. A rank then starts another, which learns what it needs from the
  ledgers and from the ranks.
"""
