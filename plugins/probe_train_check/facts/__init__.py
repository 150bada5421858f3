"""What is gathered once for all the rules: gradients, batches, model calls and experiments."""
