"""Reading each table format as rows, and converting and widening the types of their columns.

base          what the readers of every format share
formats       picks the reader for a file's name
text_file     decodes a file into lines
text          reads CSV, TSV, JSON Lines and plain lines
dialect       guesses a CSV file's delimiter and header
records       parses CSV records, given the dialect
json_array    reads a JSON array of objects
tar           reads WebDataset tars
batches       what Parquet and Arrow files share
parquet       reads Parquet
arrow         reads Arrow files and streams
value_types   a column's type, and the rules for widening it
declared      parses the types that a run file declares
arrays        takes nested Arrow arrays apart, and finds their types
casts         gives an array another type, losing nothing
from_python   converts Python's values to Arrow's
to_python     converts Arrow's values to Python's
parts         writes and reads a run's Parquet outputs
media         images and audio, as `datasets` stores them
tar_writing   writes rows as WebDataset samples
digests       hashes Arrow columns
row_bytes     gives Arrow rows as bytes to hash
"""
