"""Metrics, calibration, evidence analyses and the pages that show them."""
