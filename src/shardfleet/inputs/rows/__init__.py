"""A row handler's inputs.

hashes          the hash of each row, and of all of a shard's
hidden_tables   refuses tables that would be taken for one row
hive            columns from folders such as lang=en
named_file      where the file is that a row names
part_shards     cuts the parts of the step before into shards
reader          reads a shard's rows
recut           cuts a changed table, so that its shards keep their rows
sharder         cuts and groups files into numbered shards
survey          samples the tables, to choose a shard's size
"""
