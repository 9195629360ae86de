"""An energy model that is a sum over atoms, and so serves any number and order of them."""
