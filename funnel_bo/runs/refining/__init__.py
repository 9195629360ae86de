"""Ranking a run's isomers again, under another potential."""
