"""The parts of cpu_compare.py."""
