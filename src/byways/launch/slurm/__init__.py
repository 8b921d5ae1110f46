"""Workloads as Slurm jobs: one for the head, and one for each slice."""
