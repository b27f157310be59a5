"""One minimiser, with its coordinates and its checkpoint, for `tune` and `fit`."""
