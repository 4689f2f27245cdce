"""The work of `plan`, `verify`, `compare` and `probe`, which take over a script at its first Trainer."""
