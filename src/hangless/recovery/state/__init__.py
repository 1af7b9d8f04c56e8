"""Turns the state of the program's objects into the bytes of a safetensors file, and back.

Read `_objects.py` first. `_tree.py` splits a state into its tensors and a JSON *tree* of everything else, and
`_layout.py` places both in the file. Nothing here pickles, imports a module for a snapshot, or communicates.

docs/reference/formats.md describes the result. It is a stored format: every later release must read it.
"""
