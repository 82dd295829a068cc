"""Train a checkpoint further with GRPO and a reward of your own: python train_with_your_own_reward.py RUN OUT"""

import sys

from transformers_gloc import GlocEhrGRPOConfig, GlocEhrGRPOTrainer, gloc_ehr_reward
from transformers_gloc.data import PreparedDataset


def cites_abnormal_results(completions, findings, **kwargs):
    """The share of the record's very high and very low results that a completion cites."""
    rewards = []
    for completion, found in zip(completions, findings, strict=True):
        abnormal = [finding for finding in found if ", very " in finding]
        rewards.append(sum(finding in completion for finding in abnormal) / max(len(abnormal), 1))
    return rewards


def main(run, out, steps=20):
    data = PreparedDataset(f"{run}/data")
    labels = data.labels("mortality", "train").to_pylist()[:200]
    records = dict(data.records(row["subject_id"] for row in labels))
    rows = [
        {
            "record": records[row["subject_id"]],
            "task": "mortality",
            "prediction_time": row["prediction_time"],
            "label": row["boolean_value"],
        }
        for row in labels
    ]
    args = GlocEhrGRPOConfig(out, max_steps=steps, learning_rate=1e-5, max_completion_length=96, report_to="none")
    trainer = GlocEhrGRPOTrainer(f"{run}/model", [gloc_ehr_reward, cites_abnormal_results], args, rows)
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
