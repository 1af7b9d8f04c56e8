"""Private. Pure functions from the snapshots of a job's ranks to a verdict and its text.

Read `_diagnose.py` first. It builds the picture of who waits for whom (`model/`), and runs the rules
(`rules/`) over it in order. `_post_mortem.py` does the same for a job that has ended.

What always holds here:

- There is no I/O and no clock. The time is `JobSnapshot.now`, so one snapshot always gives one result.
- A false alarm is worse than a slow one. A rule fails a group before its timeout only on proof, and names no
  culprit rather than guess.
- The first cause wins: a rank that only suffered from an earlier failure is never blamed.
- Ranks are read one after another, so a snapshot may show a state that never existed.
- A job may have thousands of ranks, so no rule does work for every pair of them unless their records do.

A few words have one meaning throughout. A *key* identifies a group, and a *view* is one rank's `Membership`
of it. A *gone* rank has died or left. A *frozen* one is stopped, or a thread of it holds the GIL. A *silent*
one is on a host that does not answer. A *side* is a set of ranks that made the same call.
"""
