"""The private and version-bound APIs of torch, behind plain functions.

Read `_patches.py` first: it lists everything in torch that hangless replaces, and every replacement goes
through it. Each other file covers one part of torch. A new version of torch should need changes only here and
in `c10d/`. Nothing here imports from the rest of hangless, except for `system/`.

Every `import torch` loads this file and `_patches.py`, so both import only the standard library.
"""
