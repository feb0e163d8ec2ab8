"""Submits jobs, pipelines and sweeps, here or to Slurm, and follows them. Only checking a job imports torch."""
