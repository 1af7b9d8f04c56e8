"""Injects faults into real jobs, for `hangless demo` and `hangless bench faults`.

Read `_faults.py` first: it lists the faults and the verdict that each should get. To *play* a fault is to run
a small job in which it happens (`_play.py`); `_scoring.py` then judges what the ranks saw, or under watch
what the report says. `_demo.py` and `_bench_faults.py` are the two commands, and `_recovery.py` is the
demo's last part.

Every backend is scored by the same rules, and a fault touches only processes of its own job.
"""
