"""Taking a backdoor out of the weights."""
