"""Explains jobs that did not use hangless, from their Flight Recorder dumps or their text logs.

Read `_result.py` first, then `_diagnose.py`. `flight_recorder/` and `logs/` each turn their input into an
`ImportedJob`, which holds the same kind of snapshot as a monitor takes.

- No input is trusted. Sizes and ranks are bounded, and text is sanitized before it is shown.
- These records are incomplete, so every verdict says how certain it is and what evidence is missing.
- Nothing here imports torch.
"""
