"""The files that `shardfleet init` writes, many of them from the folder `templates`.

clusters   files for Slurm, Kubernetes and Compose
project    a first project, and the examples with their sample data
schema     a JSON Schema of run files
shipped    the files that come with shardfleet, and its own wheel
writer     writes the files, and says what to run next
"""
