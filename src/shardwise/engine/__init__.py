"""Forward, backward and the optimizer's step under a plan; evaluation; the full model."""
