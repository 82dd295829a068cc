"""Fine-tune H-BERT on CCSR classes and cohorts, and score it. It is pre-trained first unless the folder has that."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("hbert_phenotyping", __doc__)
