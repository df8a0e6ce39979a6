"""A row handler's inputs.

hidden_tables   refuses tables that would be taken for one row
hive            columns from folders such as lang=en
reader          reads a shard's rows
sharder         cuts and groups files into numbered shards
survey          samples the tables, to choose a shard's size
"""
