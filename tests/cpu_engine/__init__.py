"""Tests of the C engine on its own, with ranks as threads."""
