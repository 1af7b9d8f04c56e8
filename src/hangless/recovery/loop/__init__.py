"""`hangless.steps` inside a rank: it restores the objects, counts the steps and takes the snapshots.

Read `_steps.py` first. The public function, which checks its arguments, is in `c10d/_steps.py`.

All of this runs on the thread that runs the loop, between two steps.
"""
