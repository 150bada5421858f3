"""Describes and generates cases. Nothing here imports torch."""
