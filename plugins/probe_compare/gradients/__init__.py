"""Compares two grad_probe runs. `findings.py` is the entry."""
