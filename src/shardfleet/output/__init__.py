"""A run's own records in its output, which is the truth about it.

bucket_folders   folders as outputs in a bucket
checkpoints      each shard's last checkpoint
code_versions    the versions of the code that made the outputs
committed        a run's outputs, as files or folders
copies           tells a copied output from the original
fence            makes writes fail once the run's lock is lost
fence_disk       that fence on a disk
fence_s3         that fence in a bucket
host_record      which host serves the run
numbered_files   compare-and-swap on a store
old_results      takes rows' results out of a previous part
one_schema       widens a row handler's parts to one schema
part_types       the types of each part
parts            a step's outputs, as the next step sees them
pipeline         the folder that holds a pipeline's steps
previous         outputs that wait for their replacements
receipts         whose each file is, and whether it is intact
records          the files under _shardfleet/
reuse_maps       which old rows serve each shard
row_records      the hashes of each part's input rows
spend            what the calls have cost
"""
