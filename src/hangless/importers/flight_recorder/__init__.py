"""Private. Flight Recorder dumps, in and out."""
