"""Running a recipe's stages in a run's folder, and resuming them."""
