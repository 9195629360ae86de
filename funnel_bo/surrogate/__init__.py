"""Observations in, decisions out: one model, a batch of models, and suggestions from a table."""
