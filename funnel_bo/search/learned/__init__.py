"""The search on a model that is learned on the fly, for potentials whose calls are costly."""
