"""Triton kernels: one algorithm per file. ptx.py holds the inline PTX and sync.py the protocol."""
