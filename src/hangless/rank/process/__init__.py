"""Private. What concerns a rank's process as a whole: exit, fork, signals and stacks.

Read `_hooks.py` first.

What always holds here:
- No handler of the program's is replaced. Our hooks call the ones that were there before.
- A forked child closes our descriptors, and tells nobody.
- Jobs are known only through what they register with the hooks.
"""
