"""Train direct Yes or No answers for all tasks together."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("direct", __doc__)
