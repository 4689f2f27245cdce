"""What is learned of a model and its loss by running them. It changes neither."""
