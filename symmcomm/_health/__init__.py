"""Noticing a failure, and agreeing on whose it is."""
