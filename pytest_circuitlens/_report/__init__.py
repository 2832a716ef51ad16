"""The results record, and everything that is drawn from it. Nothing here imports torch or pytest."""
