"""Calibrate on the tuning split, and write the run's `model/`."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("calibration", __doc__)
