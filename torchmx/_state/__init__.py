"""Contents of varying size in `state_dict()`s, pickles and torch's other tools."""
