"""A job from its checked config to its report, and each process's part in it."""
