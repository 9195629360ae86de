"""Searches of a series of sizes or compositions, in which neighbours seed each other."""
