"""Pre-train H-BERT to predict the codes that were taken out of a visit, with their ancestors."""

from transformers_gloc.training.hbert.runner import run_pretraining
from transformers_gloc.training.hbert.script import run_script

if __name__ == "__main__":
    run_script(run_pretraining, __doc__)
