"""Which layouts keep an optimizer's update."""
