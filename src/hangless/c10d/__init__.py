"""What torch and the user call: the `ProcessGroup`, its collectives, and the public functions.

Read `_process_group.py` first, and then `allreduce` in `_collectives.py`. Torch finds the backend through
`_autoload.py`, and has `_create.py` make each group.

This folder translates torch's conventions into calls on a `Group`, which holds a group's state. A variable
named `process_group` is torch's object, and one named `group` is usually that `Group`. The arguments of a
CPU call are checked before it takes a place in the group's order, so a refused call leaves the group usable.

Every `import torch` loads this file and `_autoload.py`, so neither may import anything heavy.
"""

NAME = "hangless"
"""The backend's name, as `init_process_group` takes it."""

default_groups_made = 0
"""By this process, on any backend. `_autoload.py` counts them."""
