"""Private. Finds a job in which no rank makes a call or moves. No call's timeout can end such a hang.

Read `_watch.py` first, which measures for how long one host's ranks have been still. `_judge.py` decides
for the whole job, from what each host says. With several hosts, `cluster/_idleness.py` connects the two.

What always holds here:
- While a host's ranks make calls, only their ledgers' headers are looked at.
- No rank is paused, and nothing that is learned here reaches the diagnosis of calls.
- What cannot be seen counts as moving: a silent host, a stopped rank, a rank that has not arrived.
"""
