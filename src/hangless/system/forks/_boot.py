"""The script that starts the fork server.

It is a file of this package because the frame of a `python -c` command would look like the user's code in a
rank's stack.
"""

import importlib
import json
import sys

if __name__ == "__main__":  # A rank's `multiprocessing` children load this file again.
    path, module, arguments = json.loads(sys.argv.pop())
    if path is not None:
        sys.path[:] = path
    elif not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # This file's folder.
    importlib.import_module(module).main(*arguments)
