"""From a run's `input`, `manifest` or `num_shards` to its shards.

braces       expands braces in a pattern
content      the hash of a shard handler's inputs
discovery    streams a run's shards; begin reading here
globs        matches names, a folder at a time
groups       `files_per_shard`
links        takes a file once, however many links lead to it
listing      lists the files that `input` names
lookup       finds the size and version of named files
manifest     a manifest's rows as shards
own_output   keeps a run's output out of its inputs
pieces       `split`
rows         a row handler's inputs
scopes       the folders that `input` searches, and their files' names
step_shards  a shard handler's shards, from the parts of the step before
url_probes   asks web servers about their files
versions     tells whether a file is still the one that was published
"""
