"""Workloads on Kubernetes: a JobSet, or plain Indexed Jobs."""
