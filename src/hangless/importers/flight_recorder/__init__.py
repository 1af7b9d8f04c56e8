"""Reads the dumps of PyTorch's Flight Recorder, and writes such dumps for a hangless job.

Read `_job.py` first: it joins the ranks' dumps and explains them. Before that, `_readers.py` hands each file
to a reader process, where `_format.py` decodes it and `_dump.py` reduces it to a small `Dump`. `_export.py`
writes.

A dump is usually a pickle from a stranger. It is decoded only in a reader process, which has limits on memory
and time and lets a pickle call nothing.
"""
