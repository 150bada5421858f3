"""Decides whether two runs differ, by what their user gets. `tensors/` then finds the place."""
