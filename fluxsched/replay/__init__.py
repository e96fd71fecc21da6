"""Plays a workload through the production core on a simulated clock."""
