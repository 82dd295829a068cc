# The default: a small Qwen3 and its tokenizer, trained on the spot. It uses a GPU where there is one, and needs none.
# A number under `auto` is for 4,000 patients, and grows or shrinks with the data.
vocabulary: {max_positions: {auto: 256}, cases_a_stay: 0.5}
forecasting: {hidden_size: {auto: 64}, epochs: 8, max_steps: {auto: 3000}, learning_rate: 1.0e-2, weight_decay: 0.1}
backbone:
  {hidden_size: 128, num_layers: 4, num_heads: 4, vocab_size: 8192, epochs: 2, max_steps: {auto: 100}, batch_size: 32, learning_rate: 3.0e-3}
descriptions: {size: 64}
encoder:
  {hidden_size: {auto: 64}, num_layers: 1, num_heads: 4, value_size: 64, keep_concept: 0.8, value_weight: 2, event_dropout: 0.4,
   epochs: 60, max_steps: {auto: 500}, batch_size: 64, learning_rate: 3.0e-3}
warmup:
  {epochs: 4, max_steps: 100, batch_size: 64, learning_rate: 2.5e-3, early_stopping: false,
   event_dropout: 0.4, position_dropout: 0.1, statistic_dropout: 0.2}
distillation:
  {common_concepts: {auto: 96}, epochs: 100, max_steps: {auto: 1700}, batch_size: 256, learning_rate: 4.0e-3, bf16: false,
   event_dropout: 0.3, position_dropout: 0.02}
interface:
  {global_memory_size: 4, resampler_num_layers: 1, resampler_num_heads: 4, local_memory_size: 16, local_text_tokens: 16, gate_init: -1,
   use_mean_state: true, global_layers: [0, 2], local_layers: [1, 2, 3]}
global_alignment:
  {train: [backbone, resampler, global_attention], epochs: 2, max_steps: 100, learning_rate: 2.0e-3, max_response_tokens: 64}
local_alignment:
  {train: [backbone, selector, local_attention], local_memory_size: 24,
   epochs: 4, max_steps: 200, learning_rate: 2.0e-3, max_response_tokens: 64}
direct:
  {train: [backbone, resampler, global_attention, local_attention], soft_targets: 1, early_stopping: false,
   epochs: 20, max_steps: 450, batch_size: 64, learning_rate: 1.5e-3, event_dropout: 0.4, position_dropout: 0.1}
rationales: {attributed: encoder, examples: {auto: 10000}, epochs: 3, tuning_examples: 512, shortlist: 8, event_dropout: 0.4, position_dropout: 0.1}
sft: {epochs: 3, max_steps: {auto: 900}, learning_rate: 2.0e-3, answer_weight: 2, replay_weight: 2, citation_weight: 1}
grpo:
  {epochs: 0.5, max_steps: 60, batch_size: 16, learning_rate: 1.0e-4, max_completion_tokens: 96,
   evidence_weight: 6, unsupported_penalty: 1.5, attribution_share: 0.5, soft_targets: 1, event_dropout: 0.4, position_dropout: 0.1}
baselines:
  ehr_bert:
    {epochs: 11, max_steps: 5000, batch_size: 64, learning_rate: 2.5e-3, bf16: false, early_stopping: false,
     event_dropout: 0.4, position_dropout: 0.1, statistic_dropout: 0.2}
