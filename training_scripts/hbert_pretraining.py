"""Pre-train H-BERT to predict the codes that were taken out of a visit, with their ancestors."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("hbert_pretraining", __doc__)
