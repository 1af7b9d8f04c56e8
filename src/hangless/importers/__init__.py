"""Private. Flight Recorder dumps and text logs as snapshots, and back. It trusts no input."""
