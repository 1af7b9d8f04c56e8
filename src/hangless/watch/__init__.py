"""Private. Watch mode: writes the calls of torch's own groups into the ledger, and moves none of their data.

Collectives are copied from torch's Flight Recorder, and only when they stand still or the monitor asks. What
the recorder lacks is noted by thin wrappers: Gloo's messages, who waits, and which call a peer has broken.

Read `_sampler.py` first, then `_part.py` and `_wrappers.py`. `c10d/_watching.py` starts it all.

What always holds here:
- Nothing raises into the program, or changes an argument or a result. A fault of ours costs one warning.
- Only the sampler's thread reads a recorder's entries, since that may block. Nobody waits long for it.
- A ledger says when it was last complete, so that a call which it lacks is never held against a rank.
- The program is held up only after torch has failed, so that the verdict comes before the rank's end.
"""
