"""Private. Linux and Python plumbing, with no policy.

Each file stands alone; `_threads.py` is the one to read first, since it lists a rank's threads and locks.

What always holds here:
- Nothing imports torch, ZeroMQ or a Python module from another folder of hangless.
- Nothing knows of ranks' verdicts, groups or engines.
"""
