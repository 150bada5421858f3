"""Turns overrides and presets into checked requests, with Hydra."""
