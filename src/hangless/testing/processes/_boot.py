"""Starts the fork server. A file of this package, since a `-c` frame would pass for the user's in stacks."""

import json
import sys

if __name__ == "__main__":  # A rank's `multiprocessing` children load this file again.
    sys.path[:], arguments = json.loads(sys.argv.pop())
    from hangless.testing.processes._server import main

    main(*arguments)
