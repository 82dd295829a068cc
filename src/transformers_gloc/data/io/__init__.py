"""Finding files, reading their formats and spellings, and the DuckDB connection that they are loaded into."""
