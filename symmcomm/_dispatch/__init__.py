"""What to run for a call: a pure function over a table."""
