"""The `hangless` command and its sub-commands. This package is private.

Read `_app.py` first: it lists the commands and their arguments. `run`, `status`, `explain`, `bench` and
`demo` are implemented in the folders of those names, and `views/` holds the pictures of a job that `status`
and `explain` share.

A command imports its implementation only when it runs, so `--help`, `status` and `explain` never load torch.
Text from a job is untrusted, and is printed through `_terminal.py`. Two things here are public: the docstring
of a command, which is its help text, and the field names of the structs that `--json` prints.
"""
