"""Check mode: all ranks' PTX under one seeded scheduler and the PTX memory model. See docs/protocol.md."""
