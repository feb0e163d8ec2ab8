"""From a file of steps to jobs on a cluster."""
