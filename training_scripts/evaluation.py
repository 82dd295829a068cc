"""Write held-out predictions, metrics and the report."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("evaluation", __doc__)
