"""What the forecaster learns from: its targets, how long each patient was followed, and the examples."""
