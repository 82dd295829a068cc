"""Train the baselines."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("baselines", __doc__)
