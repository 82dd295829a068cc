"""Fine-tune on the rationales with TRL's SFTTrainer, under soft and hard selection."""

from transformers_gloc.training.runner.script import run_stage

if __name__ == "__main__":
    run_stage("sft", __doc__)
