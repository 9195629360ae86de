"""The names of the steering policies, kept apart so that `--help` can list them without loading torch."""

POLICIES = ("thompson", "gibbon", "ei", "mes", "mean", "uniform")
SEARCH_POLICIES = (*POLICIES, "estimate")
