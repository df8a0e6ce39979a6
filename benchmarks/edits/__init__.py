"""A small job, the edits that its user makes, and the systems that have to keep up with them."""
