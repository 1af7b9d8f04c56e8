"""`python -m hangless`."""

from hangless.cli._app import main

if __name__ == "__main__":
    main()
