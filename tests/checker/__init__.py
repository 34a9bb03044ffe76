"""Tests of check mode itself. `make verify` is what turns it on the kernels."""
