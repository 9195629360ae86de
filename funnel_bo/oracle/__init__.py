"""The only way from a search to the true potential: the limits, the ledger and the workers."""
