"""Fetch the pretrained backbone, or train a small Qwen3 and its tokenizer."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("backbone", __doc__)
