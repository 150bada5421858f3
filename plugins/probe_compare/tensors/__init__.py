"""Compares two tensor_check runs or msprobe dumps. `comparison.py` is the main loop."""
