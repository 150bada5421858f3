"""What a job is asked to do: the common keys, and the checking of any config value."""
