"""Private. Who waits for whom, and who is to blame: the facts that the rules work from.

Read `_needs.py` first, then `_wait_graph.py`, which builds the graph from a `JobIndex`.

Each object here describes one snapshot and is thrown away with it, so what it caches is never stale. Nothing
here fails a group; that is for `rules/`.
"""
