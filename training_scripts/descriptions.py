"""Embed and whiten the description of every event token."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("descriptions", __doc__)
