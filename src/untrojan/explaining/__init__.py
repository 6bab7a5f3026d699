"""Where in the network a backdoor lives."""
