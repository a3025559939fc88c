"""The checkpoint format, and building networks from it."""
