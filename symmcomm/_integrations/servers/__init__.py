"""What the plugins for inference servers share."""
