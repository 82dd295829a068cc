"""One module for each stage of a recipe, under the stage's name."""
