"""What surrounds a search: the request, the loop, the folder and the report."""
