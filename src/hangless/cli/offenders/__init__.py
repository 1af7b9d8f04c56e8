"""Private. `hangless offenders`: the hosts that were at fault, from the events of many jobs.

Read `_offenders.py` first. `_input.py` turns the given paths into events, `_blame.py` decides which verdicts
count against which hosts, `_result.py` sums those up, and `_text.py` prints the sums.

A host is blamed only on evidence, and nothing in a file is trusted. Nothing here imports torch.
"""
