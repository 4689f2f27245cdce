"""Pipeline parallelism, by replaying an unmodified forward on each stage."""
