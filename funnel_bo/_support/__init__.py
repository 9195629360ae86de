"""Small pieces that every part may use: checks, storage, tensors, lazy exports and compilation."""
