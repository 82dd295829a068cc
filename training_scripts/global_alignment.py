"""Align the global memory with the hospital course."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("global_alignment", __doc__)
