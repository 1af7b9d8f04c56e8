"""Explains a job from the lines that NCCL's watchdog, Gloo and torchrun wrote to its logs.

Read the files in the order of the data: `_scan.py` finds the messages, `_facts.py` keeps what they say about
each rank, and `_job.py` builds a job from that and explains it.

A log may be of any length, and may have been wrapped, coloured or mixed with other ranks' lines. It is read
once, in memory that does not grow with it.
"""
