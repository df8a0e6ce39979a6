"""Finding a run's servers through its output, and keeping the record by which others find ours."""
