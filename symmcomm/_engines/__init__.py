"""The engines, which turn a planned call into launches. Nothing above them asks which one it has."""
