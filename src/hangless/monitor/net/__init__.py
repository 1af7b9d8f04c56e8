"""Private. The messages and sockets between the monitors of a job's hosts.

Read `_messages.py` first, and then `_channel.py`, which carries the messages. `_prober.py` finds out why
a host is silent.

What always holds here:
- Only `_channel.py` imports ZeroMQ, so a monitor on one host can use the rest.
- Sending never blocks, and any message may be lost or arrive twice.
- A message from another host is checked before it is used, and dropped if its values are impossible.
- No two hosts' clocks are assumed to agree.
"""
