"""Finding how tensor parallelism can split a model, from the dataflow of one forward."""
