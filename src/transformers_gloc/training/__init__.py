"""The stages of a recipe, and the runner that orders and resumes them."""
