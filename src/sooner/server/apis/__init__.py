"""The protocols. Each reads its body into a job, and writes the events that come of it."""
