"""Prompt and circuit files to plain rows and names. These modules import only the errors."""
