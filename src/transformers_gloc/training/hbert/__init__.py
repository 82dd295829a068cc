"""H-BERT from a source to scores, patient embeddings and a report."""
