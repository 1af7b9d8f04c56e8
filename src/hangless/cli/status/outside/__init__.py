"""`hangless status --pid`: looks at a job from outside, so the job need not know of hangless.

Read `_look.py` first. The other files are its steps, in this order:

- `_process.py` reads one process, and `_search.py` finds the processes that are ranks.
- `_numbering.py` gives them their numbers, and says which ranks are not there.
- `_sampling.py` reads each rank several times, and `_stacks.py` says what one stack shows.
- `_finding.py` decides which ranks stand apart. It does no I/O.
- `_report.py` turns that into what `--json` prints, and prints it for people.

The job gets no signal, is never paused, and has nothing written to its memory or its files.
"""
