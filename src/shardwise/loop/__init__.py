"""`parallelize`: a script's own loop around a model that is spread over the devices."""
