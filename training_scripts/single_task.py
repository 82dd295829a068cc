"""Train a direct model for each task on its own. Pass `--enabled true`."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("single_task", __doc__)
