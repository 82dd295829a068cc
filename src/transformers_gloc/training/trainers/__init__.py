"""The trainers and their losses. They take a model, arguments, datasets and a collator, and know of no run."""
