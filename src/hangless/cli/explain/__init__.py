"""`hangless explain`: says what went wrong in a job, from the files that it left behind.

Read `_explain.py` first. `_search.py` turns the given paths into the files of one job, `_ours.py` diagnoses a
job that used hangless and `_imports.py` one that did not, and `_text.py` prints the result.

Files are recognised by content, and nothing in them is trusted. One unreadable file among good ones is only a
warning. Nothing here imports torch.
"""
