"""Fit the event vocabulary on the training patients, and cut every case's record."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("vocabulary", __doc__)
