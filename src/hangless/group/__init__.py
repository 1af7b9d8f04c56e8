"""Private. A process group of the backend: supervision from `rank`, joined to the engines.

Read `_group.py` first. A `Group` pairs a CPU half (`_cpu.py`) with a CUDA half (`cuda/`), and
`_factory.py` makes groups.

What always holds here:
- The two halves fail together, with one verdict, in the order that `Group.apply_verdict` gives.
- The job lock guards each change of a group's phase.
- A future's callbacks run neither on an engine's thread nor on the watchdog.
"""
