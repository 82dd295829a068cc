"""The steps from what a reader hands over to a prepared dataset. `conversion` runs them in order."""
