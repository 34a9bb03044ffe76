"""`make gpu-check`: the GPU tests and timings, with no network and no installs. See docs/performance.md."""
