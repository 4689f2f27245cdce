"""The ways from a batch to its gradients. `spec.batch_route` says which one a job takes."""
