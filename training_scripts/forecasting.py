"""Train the forecaster on what the records show next."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("forecasting", __doc__)
