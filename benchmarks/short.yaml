# Recipe `cpu` with its networks and its forecaster as they are, and its other loops cut to about a tenth.
extends: cpu
backbone: {max_steps: 40}
encoder: {max_steps: 150}
warmup: {max_steps: 20}
distillation: {encoders: 0, folds: 2, lightgbm_share: 0, max_steps: 500}
global_alignment: {max_steps: 10}
local_alignment: {max_steps: 15}
direct: {max_steps: 300, learning_rate: 2.0e-3}
rationales: {examples: 600, tuning_examples: 32}
sft: {max_steps: 30, learning_rate: 5.0e-4, checkpoints: 1}
grpo: {max_steps: 2, checkpoints: 1}
baselines: {systems: []}
evaluation: {chain_cases: 100, evidence_cases: 50, interventions: false, resamples: 200}
