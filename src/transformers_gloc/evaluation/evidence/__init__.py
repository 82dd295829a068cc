"""Whether cited evidence is in the record, and whether the answer rests on it."""
