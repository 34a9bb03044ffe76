"""Tests of the virtual node itself."""
