"""Turns a running model into events."""
