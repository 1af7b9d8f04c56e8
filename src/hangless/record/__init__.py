"""Private. What ranks write down, and the formats of that and of the verdict.

Each rank keeps a ledger: a file with a header, a ring of fixed-size records of its calls, and notes for
everything else. A reader turns a ledger into a snapshot, from which `diagnosis` draws a verdict.

Read `_snapshot.py` first, then `_layout.py`, `_writer.py` and `_reader.py`. `_compaction.py` keeps
a ledger small.

What always holds here:

- The formats are released. Note tags, field names, enum values and the order of `Kind`, `DTYPES` and
  `REDUCE_OPS` stay as they are, and a new field has a default. Any other change needs a new version, with
  a migration in `_header.py` or `_report.py`, and a sample under tests/record/samples. The same holds
  for `_events.py`, whose samples are under tests/telemetry/samples.
- Only its own rank writes a ledger. Readers take no lock, so a rank that is frozen or dead cannot block one,
  and they skip whatever is half written.
- No record holds the values of a tensor, and nothing here imports torch.
"""
