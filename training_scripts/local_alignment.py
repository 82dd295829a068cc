"""Align the local memory with masked concepts, under forced, soft and hard selection."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("local_alignment", __doc__)
