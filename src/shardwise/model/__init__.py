"""The user's model, loss and optimizer, and the means to run them."""
