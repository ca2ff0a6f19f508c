"""Reads the keys and values of text files. Start at `reader.py`."""
