"""Training examples: their store, sampling and augmentation."""
