"""Private. The rules of the diagnosis, one kind of fault to a file.

`_diagnose.py`, one folder up, gives their order. Read `_creation.py` first, as a short and complete rule.

A rule is a `find_*` function that adds to a `Findings`. It may fail a group, warn about it, or hold it: keep
later rules away while evidence that could change the verdict is still on its way. It never replaces the
verdict of an earlier rule.
"""
