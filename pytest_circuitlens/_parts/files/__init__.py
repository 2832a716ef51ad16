"""Readers of the files that hold directions and sparse dictionaries."""
