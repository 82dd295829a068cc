"""TRL's GRPO, with each completion's own record, and the answer, sufficiency and replay losses.

`GRPOTrainer` has no public way to carry more than text and images, and would train without the record. So this file
overrides its private methods, each with its reason, and setup.cfg pins TRL's minor version.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import split_tensor_dict

from ...errors import InputError
from ...models import GlocEhrForCausalLM, GlocEhrProcessor
from ...models.decoding import Grammar, decode, sample
from ...models.ehr_positions import Positions, pad_positions
from ...models.modeling_ehr_memory import EhrMemory
from ...models.response_format import parse_response
from .base import RecordConfig, RecordTrainer, load_parts, read_case, read_label
from .packing import Packed, Scores
from .precision import casting_once
from .rewards import gloc_ehr_reward


@dataclass
class GlocEhrGRPOConfig(RecordConfig, GRPOConfig):
    """TRL's `GRPOConfig` with the paper's defaults, and the weights of the losses beside the policy's.

    Args:
        trained_parts: As in [`GlocEhrSFTConfig`].
        answer_weight: Weight of the loss on the label after each sampled chain.
        sufficiency_weight: Weight of the loss on the label from the question and the chain's bullets alone.
        replay_weight: Weight of the loss on the label with no chain, which keeps up the direct answer.
        soft_targets: The share of the answer and replay losses' target that is a row's `probability`, not its label.
    """

    answer_weight: float = 1
    sufficiency_weight: float = 0.5
    replay_weight: float = 1
    soft_targets: float = 0
    num_generations: int | None = 4
    beta: float = 0.04
    loss_type: str = "grpo"
    log_multimodal: bool = False

    def __post_init__(self) -> None:
        if self.top_k or self.top_p < 1 or self.min_p or self.repetition_penalty != 1 or self.use_vllm:
            raise InputError("GRPO samples from the model's whole distribution. Only its temperature can be changed.")
        super().__post_init__()
        size = self.per_device_train_batch_size * self.steps_per_generation
        if size % (self.num_generations or 1):
            raise InputError(f"A process samples {size} rows at a time, which is no multiple of `num_generations`.")


@dataclass(eq=False)
class GrpoExample:
    """A prompt with its record. `findings` gives the credit for citing each finding of that record."""

    prompt: list[int]
    positions: Positions
    findings: dict[str, float]
    label: bool | None
    probability: float | None


@dataclass
class GlocEhrGRPOCollator:
    """Reads the rows that [`GlocEhrGRPOTrainer`] describes, one for each group of completions.

    Unless a row has its own `findings`, the credit of each is the share of training records that do not have it.
    """

    processor: GlocEhrProcessor

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> list[GrpoExample]:
        examples = []
        for row in rows:
            prompt, positions = read_case(self.processor, row)
            label = None if row.get("label") is None else read_label(row) >= 0.5
            findings = row.get("findings") or self.rarities(positions)
            examples.append(GrpoExample(prompt, positions, findings, label, row.get("probability")))
        return examples

    def rarities(self, positions: Positions) -> dict[str, float]:
        vocabulary = self.processor.vocabulary
        frequencies = vocabulary.frequencies[positions.token_ids].tolist()
        return {finding: 1 - frequencies[first] for finding, (first, *_) in positions.findings(vocabulary).items()}


class Groups:
    """The rows of a batch, by the example that each completes."""

    def __init__(self, images: list[list[GrpoExample]]):
        self.examples = list(dict.fromkeys(example for (example,) in images))
        self.of_row = [self.examples.index(example) for (example,) in images]


class GlocEhrGRPOTrainer(RecordTrainer, GRPOTrainer):
    """TRL's `GRPOTrainer` for GLoC-EHR. It reads a record and its prompt once for all of their completions.

    Args:
        model: A `GlocEhrForCausalLM`, or the name or folder of a checkpoint. The reference is a copy of it.
        reward_funcs: One function or several, as for TRL, by default [`gloc_ehr_reward`]. Each is called with
            `completions`, the dataset's columns, and `findings`: for each completion, the findings of its record with
            their credits. It returns one number for each completion.
        args: A [`GlocEhrGRPOConfig`].
        train_dataset, eval_dataset: A `datasets.Dataset` or a list of dicts. A row has the pipeline's `record`, `task`
            or `question`, and `prediction_time`, and a `label`. Further columns are passed to the reward functions.
        processing_class: The `GlocEhrProcessor`, by default that of the model's checkpoint.
        data_collator: By default a [`GlocEhrGRPOCollator`].
        kwargs: As for `GRPOTrainer`, such as `callbacks` and `optimizers`.

    Example:

    ```python
    def brevity(completions, **kwargs):
        return [-len(completion) / 1000 for completion in completions]

    rows = [{"record": record, "task": "mortality", "prediction_time": time, "label": True}]
    trainer = GlocEhrGRPOTrainer("run/model", [gloc_ehr_reward, brevity], GlocEhrGRPOConfig("tuned"), rows)
    trainer.train()
    trainer.save_model()
    ```
    """

    def __init__(
        self,
        model: GlocEhrForCausalLM | str,
        reward_funcs: Any = gloc_ehr_reward,
        args: GlocEhrGRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: GlocEhrProcessor | None = None,
        data_collator: GlocEhrGRPOCollator | None = None,
        **kwargs: Any,
    ):
        if not isinstance(args := args or GlocEhrGRPOConfig(), GlocEhrGRPOConfig):
            raise InputError("`args` must be a GlocEhrGRPOConfig, which takes the settings of TRL's GRPOConfig too.")
        model, processor = load_parts(model, processing_class)
        self.read_rows = data_collator or GlocEhrGRPOCollator(processor)
        self.encoded: dict[GrpoExample, torch.Tensor] = {}
        # With a beta, TRL would load a whole second model from disk. A copy can share all that is frozen.
        beta, args.beta = args.beta, 0
        super().__init__(model, args, processor, train_dataset, eval_dataset, reward_funcs=reward_funcs, **kwargs)
        self.beta = args.beta = beta
        self.trains_encoder = any(weight.requires_grad for weight in model.model.ehr_encoder.parameters())
        if beta:
            self.release_model()
            frozen = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
            self.ref_model = deepcopy(model, frozen).to(args.device).requires_grad_(False).eval()

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        """The last point at which a row is whole. Each is read here, once for its group."""
        size, args = self.num_generations if self.model.training else self.num_generations_eval, self.args
        self.encoded.clear()
        self.examples = [example for example in self.read_rows(inputs[::size]) for _ in range(size)]
        if (args.answer_weight or args.sufficiency_weight or args.replay_weight) and any(
            example.label is None for example in self.examples
        ):
            raise InputError("Each row needs a `label`, unless the answer, sufficiency and replay weights are 0.")
        columns = dict.fromkeys(name for row in inputs for name in row)
        rows = [
            columns | row | {"prompt": row.get("question") or row["task"], "findings": one.findings, "label": one.label}
            for row, one in zip(inputs, self.examples, strict=True)
        ]
        batch = super()._generate_and_score_completions(rows)
        if self.model.training:
            self.whole_groups = split_tensor_dict(batch, args.steps_per_generation)
        return batch

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], list[list[GrpoExample]]]:
        """TRL carries only images through sampling, policy and reference, so an example travels as one."""
        return [example.prompt for example in self.examples], [[example] for example in self.examples]

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        """TRL shuffles the rows among the batches of a step, which would part those that share a record."""
        batch = super()._prepare_inputs(generation_batch)
        return self.whole_groups[self._step % self.args.steps_per_generation] if self.model.training else batch

    def _generate_single_turn(self, prompt_ids: list, images: list, *_: Any) -> tuple[list[list[int]], None, None]:
        """In place of `generate`, which would read a prompt for each of its completions and never drop a row."""
        groups, completions = Groups(images), [list[int]() for _ in images]

        def until_the_end(ids: list[int]) -> Grammar:
            while len(ids) < self.max_completion_length and ids[-1:] != [self.text.tokenizer.eos_token_id]:
                ids.append((yield None))

        def choose(logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
            return sample(logits / self.temperature, torch.rand(len(rows), dtype=torch.float64, device=logits.device))

        def write(model: GlocEhrForCausalLM) -> None:
            prompts, memory = [example.prompt for example in groups.examples], self._memory(model, groups.examples)
            with self.blocks_gathered(), casting_once(model):
                decode(model, self.text, prompts, memory, list(map(until_the_end, completions)), choose, groups.of_row)

        with torch.no_grad():
            self.as_one_pass(self.model, write)
        return completions, None, None

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: torch.Tensor, mask: torch.Tensor, width: int, *_: Any, images: list, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor, None]:
        """One packed pass for the reference. For the policy, `batch_loss` gives its `Scores` as the model."""
        if isinstance(model, Scores):
            return model.log_probs, model.entropies, None

        def score(model: GlocEhrForCausalLM, rows: slice) -> Scores:
            groups = Groups(images[rows])
            packed, places = self._pack(model, groups, _unpadded(input_ids[rows, -width:], mask[rows, -width:]))
            return packed.run(self._memory(model, groups.examples)).scores().padded(places, width)

        size = self.args.per_device_train_batch_size
        batches = [slice(start, start + size) for start in range(0, len(images), size)]
        parts = self.as_one_pass(model, lambda bare: [score(bare, rows) for rows in batches])
        return torch.cat([part.log_probs for part in parts]), torch.cat([part.entropies for part in parts]), None

    def _memory(self, model: GlocEhrForCausalLM, examples: list[GrpoExample]) -> EhrMemory:
        """A frozen encoder reads a record once for sampling, the reference and the policy."""
        records = [example.positions for example in examples]
        ehr_inputs = pad_positions(records, self.args.device)
        if self.trains_encoder:
            return model.model.encode_records(**ehr_inputs)
        if not self.encoded.keys() >= set(examples):
            names = "ehr_attention_mask", *records[0].inputs
            read = model.model.ehr_encoder(**{name: ehr_inputs[name] for name in names})
            for example, states in zip(examples, read, strict=True):
                self.encoded[example] = states[: len(example.positions)].detach()
        states = pad_sequence([self.encoded[example] for example in examples], batch_first=True)
        return model.model.encode_records(ehr_states=states, **ehr_inputs)

    def _pack(
        self, model: GlocEhrForCausalLM, groups: Groups, completions: list[list[int]]
    ) -> tuple[Packed, list[range]]:
        packed, rows = Packed(model, self.text, len(groups.examples)), zip(groups.of_row, completions, strict=True)
        return packed, [packed.add(group, groups.examples[group].prompt, ids, self.temperature) for group, ids in rows]

    def batch_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        """One pass gives the policy and both answers with the record, and a second that from the bullets alone."""
        text, settings, groups = self.text, self.args, Groups(inputs["images"])
        examples = [example for (example,) in inputs["images"]]
        completions = _unpadded(inputs["completion_ids"], inputs["completion_mask"])
        chains = [text.closed_chain(ids) for ids in completions]
        packed, places = self._pack(model, groups, completions)
        asked = {
            name: [
                packed.add_answer(g, groups.examples[g].prompt + ids)
                for g, ids in zip(groups.of_row, responses, strict=True)
            ]
            for name, responses in (("answer", chains), ("replay", [text.chain()] * len(chains)))
            if getattr(settings, f"{name}_weight")
        }
        scores = packed.run(self._memory(model, groups.examples)).scores()
        log_odds = {name: packed.log_odds(answers) for name, answers in asked.items()}
        if settings.sufficiency_weight:
            log_odds["sufficiency"] = self._from_bullets_alone(model, groups, chains)

        loss = super().batch_loss(scores.padded(places, inputs["completion_ids"].shape[1]), inputs, *args, **kwargs)
        mode, steps = ("train", self.current_gradient_accumulation_steps) if model.training else ("eval", 1)
        for name, values in log_odds.items():
            labels = loss.new_tensor([example.label for example in examples])
            kept = loss.new_tensor([one.label if one.probability is None else one.probability for one in examples])
            part = binary_cross_entropy_with_logits(values, labels.lerp(kept, settings.soft_targets * (name in asked)))
            self._metrics[mode][f"{name}_loss"].append(self.accelerator.reduce(part.detach(), "mean").item())
            loss = loss + getattr(settings, f"{name}_weight") * part / steps
        return loss

    def _from_bullets_alone(self, model: GlocEhrForCausalLM, groups: Groups, chains: list[list[int]]) -> torch.Tensor:
        """The log-odds with no record. Any sequences can then share a row, so the rows are filled evenly."""
        text, packed = self.text, Packed(model, self.text, len(groups.examples))
        prompts = [[token for token in one.prompt if token != model.config.ehr_token_id] for one in groups.examples]
        prefixes = [
            (*prompts[group], *text.chain(parse_response(chain).bullets))
            for group, chain in zip(groups.of_row, text.tokenizer.batch_decode(chains), strict=True)
        ]
        longest_first = sorted(dict.fromkeys(prefixes), key=len, reverse=True)
        found = {prefix: packed.add_answer(packed.emptiest_row(), prefix) for prefix in longest_first}
        return packed.run(None).log_odds([found[prefix] for prefix in prefixes])


def _unpadded(ids: torch.Tensor, mask: torch.Tensor) -> list[list[int]]:
    """Rows that were padded on the right."""
    return [row[:length] for row, length in zip(ids.tolist(), mask.sum(1).tolist(), strict=True)]
