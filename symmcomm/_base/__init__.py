"""What every layer may use. Importing it imports nothing."""
