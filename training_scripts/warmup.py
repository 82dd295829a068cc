"""Warm the encoder up on the training labels."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("warmup", __doc__)
