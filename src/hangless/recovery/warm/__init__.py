"""Warm starts: restarted ranks are forked from a server that has already imported their packages.

Read `_starter.py` first, which runs in the launcher. A rank of the first attempt says what it has imported
(`_imports.py`), and the launcher makes a plan of that (`_plan.py`). The server imports what the plan lists
(`_preloading.py`), and its forks wait (`_spares.py`) until each becomes a rank (`_rank.py`).

- A cold start, as a new interpreter, is always right. It is used whenever a warm one might differ.
- The server never runs the user's own code, and has touched neither CUDA nor threads.
- A warm rank is a child of the launcher and leads its own session, as a cold one does.
"""
