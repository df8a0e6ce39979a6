"""Tables: reading each file format as rows, and the types of their columns."""
