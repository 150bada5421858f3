"""Runs a user's operations a second time, and leaves no trace of having done so."""
