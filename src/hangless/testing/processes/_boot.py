"""The script that starts the fork server.

It is a file of this package because the frame of a `python -c` command would look like the user's code in a
rank's stack.
"""

import json
import sys

if __name__ == "__main__":  # A rank's `multiprocessing` children load this file again.
    sys.path[:], arguments = json.loads(sys.argv.pop())
    from hangless.testing.processes._server import main

    main(*arguments)
