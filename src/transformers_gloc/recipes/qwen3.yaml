# The paper's sizes with this project's additions. It needs a large GPU.
extends: paper
data: {current_stay_only: false}
vocabulary: {pool_events: true, cases_a_stay: 0.5}
forecasting: {epochs: 8, moments: 1000000, max_steps: 20000, hidden_size: 128}
questions: {moments: 200000}
descriptions: {shrinkage: 0.1}
encoder: {keep_concept: 0.8, value_weight: 2, event_dropout: 0.4}
warmup: {epochs: 3, batch_size: 64, learning_rate: 1.0e-4, event_dropout: 0.4, position_dropout: 0.1, statistic_dropout: 0.2}
distillation: {epochs: 3, batch_size: 64, learning_rate: 1.0e-4, event_dropout: 0.3, position_dropout: 0.03}
interface: {local_text_tokens: 16, use_mean_state: true, use_pointer: true}
global_alignment: {compose_courses: true}
local_alignment: {compose_courses: true}
direct: {train: [resampler, global_attention, local_attention], soft_targets: 0.5, event_dropout: 0.4, position_dropout: 0.1}
single_task: {enabled: false}
rationales: {teacher: attribution, model: null, examples: 50000, epochs: 3, event_dropout: 0.4, position_dropout: 0.1}
sft: {start_from: direct, replay_weight: 1, citation_weight: 1, epochs: 2, learning_rate: 2.0e-5}
grpo: {containment: false, replay_weight: 1, attribution_share: 0.5, soft_targets: 0.5, evidence_weight: 6, unsupported_penalty: 1.5, max_steps: 1000, max_completion_tokens: 384}
calibration: {enabled: true}
