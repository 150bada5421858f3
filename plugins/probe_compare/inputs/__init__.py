"""Reads the two sides of a comparison of tensors into one form."""
