"""This machine: its GPUs, its limits, its files and its processes.

cgroups     reads the CPU and memory limits of the control group
files       private files and file locks
gpu         finds, reads and assigns GPUs
machine     the host's name, cores, memory and disks
ports       finds free TCP ports
processes   finds, measures and ends process trees
scheduler   detects a job of Slurm or another scheduler
stamps      tells whether a local file has changed
writers     finds who could still write to a file
"""
