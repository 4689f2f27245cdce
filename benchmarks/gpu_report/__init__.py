"""`make gpu-report`: parity, a race and the planner's predictions, on a machine's own GPUs."""
