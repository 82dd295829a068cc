"""`gloc serve`: a model behind `POST /ask` and, with a dataset, pages to explore it. It needs the extra `serve`."""
