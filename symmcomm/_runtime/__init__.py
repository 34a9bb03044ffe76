"""Runs prepared calls in order: staging, the fallback, the queue, and the end of a communicator."""
