"""One file for each kind of event, with the hooks into torch that produce it."""
