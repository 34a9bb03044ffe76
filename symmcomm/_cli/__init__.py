"""The `symmcomm` command."""
