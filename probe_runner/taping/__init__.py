"""Tapes a step cheaply, runs it again, and stores it as a capsule."""
