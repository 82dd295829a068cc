"""Pre-train the EHR encoder by masked prediction and description contrast."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("encoder", __doc__)
