"""Relaxing the isomers of an earlier run under another potential."""
