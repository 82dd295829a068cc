"""Distil several warmed-up encoders and LightGBM into one encoder."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("distillation", __doc__)
