# A pretrained backbone that runs on a CPU, for some hours. Its encoder is that of recipe `cpu`.
extends: cpu
backbone: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
interface: {global_layers: [14, 20], local_layers: [23, 26, 29]}
global_alignment: {train: [resampler, global_attention], max_steps: 100, batch_size: 8, learning_rate: 5.0e-4}
local_alignment: {train: [selector, local_attention], max_steps: 150, batch_size: 8, learning_rate: 5.0e-4}
direct: {train: [resampler, global_attention, local_attention], max_steps: 300, batch_size: 16, learning_rate: 3.0e-4}
rationales: {examples: 2000, tuning_examples: 64}
sft: {max_steps: 400, batch_size: 8, learning_rate: 2.0e-4}
grpo: {max_steps: 30, batch_size: 4, learning_rate: 1.0e-5, max_completion_tokens: 160}
evaluation: {evidence_cases: 250, interventions: false}
