"""Private. Answers `hangless status`."""
