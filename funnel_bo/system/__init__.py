"""What is searched: atoms, molecules, a support and a box, and what counts as a valid structure."""
