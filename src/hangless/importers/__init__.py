"""Flight Recorder dumps and text logs as snapshots, and back. Imports no torch, and trusts no input."""
