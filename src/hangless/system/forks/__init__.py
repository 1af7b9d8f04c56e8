"""A fork server: a process that imports slow modules once, and then forks a rank for each request.

The test harness and `hangless run` each start one, with a main function of their own that says what to import
and what a rank runs. The process that starts a server is its *caller*. `_forks.py` is the caller's side, and
`_server.py` is the server.

- A rank ends as a script does, with its exit handlers, its threads and its exit code.
- The server ends with the caller.
- A rank is the server's child and dies with it, unless the caller adopts it.
- Only its parent signals a rank, because only a parent knows that a pid has not been reused.
"""
