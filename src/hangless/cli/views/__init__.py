"""Private. Pictures of a job, shared by `status` and `explain`."""
