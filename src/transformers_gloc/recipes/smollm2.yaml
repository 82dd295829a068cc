# A pretrained backbone that runs on a CPU. Its encoder is that of recipe `cpu`, and its other loops are short.
extends: cpu
backbone: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
interface: {global_layers: [14, 20], local_layers: [23, 26, 29]}
global_alignment: {train: [resampler, global_attention], max_steps: 30, batch_size: 8, learning_rate: 5.0e-4, max_response_tokens: 40}
local_alignment: {train: [selector, local_attention], max_steps: 40, batch_size: 8, learning_rate: 5.0e-4, max_response_tokens: 40}
direct: {train: [resampler, global_attention, local_attention], max_steps: 200, batch_size: 12, learning_rate: 5.0e-4}
rationales: {examples: 640, tuning_examples: 16, shortlist: 6}
sft: {max_steps: 120, batch_size: 8, learning_rate: 1.5e-4, checkpoints: 1}
grpo: {max_steps: 8, batch_size: 4, learning_rate: 1.0e-5, max_completion_tokens: 144, checkpoints: 1}
evaluation: {evidence_cases: 100, interventions: false}
