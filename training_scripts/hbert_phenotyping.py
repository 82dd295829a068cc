"""Fine-tune H-BERT on CCSR classes and cohorts, and score it. It is pre-trained first unless the folder has that."""

from transformers_gloc.training.hbert.runner import run_phenotyping
from transformers_gloc.training.hbert.script import run_script

if __name__ == "__main__":
    run_script(run_phenotyping, __doc__)
