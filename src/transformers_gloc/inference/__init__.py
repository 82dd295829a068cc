"""A finished model on a dataset: loading, batching, predictions, adaptation to another site, and calibration."""
