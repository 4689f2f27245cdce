"""The whole-batch route: row-wise modules run on slices, and the code around them sees the whole batch."""
