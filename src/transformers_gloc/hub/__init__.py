"""Model cards, and releases of a checkpoint on the Hub or through PhysioNet."""
