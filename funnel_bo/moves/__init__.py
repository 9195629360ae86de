"""New structures from old, with no call of the potential: one module for each family of moves."""
