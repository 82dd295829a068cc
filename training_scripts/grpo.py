"""Reinforce right answers and supported evidence with TRL's GRPOTrainer."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("grpo", __doc__)
