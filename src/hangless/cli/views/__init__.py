"""Turns a snapshot of a job into something that people can take in, for `status` and `explain --html`.

Read `_similar_ranks.py` first: it puts ranks that do the same together. `_stack_tree.py` does that for
stacks. `_page.py` renders the HTML page from `_page.html`, `_page.css` and the other `_page_*` files.

Nothing here reads a job or prints. Every view has a fixed limit on its size, however many ranks there are.
"""
