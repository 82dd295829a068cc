"""TRL's GRPO, with each completion's own record, and the answer, sufficiency and replay losses."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOTrainer
from trl.trainer.utils import split_tensor_dict

from ...errors import InputError
from ...models import GlocEhrForCausalLM
from ...models.ehr_positions import Positions, pad_positions
from ...models.modeling_ehr_memory import EhrMemory
from ...models.response_format import ResponseFormat, parse_response
from ..loop_trainer import LoopTrainer
from ..settings import Grpo
from .completions import sample_completions
from .packing import Packed, Scores
from .rewards import total_reward


@dataclass(eq=False)
class GrpoExample:
    """A prompt. `positions` makes its record when it is needed, and `credits` values each finding of that record.

    `probability` is the direct answer before GRPO, which the losses with the record can keep as a soft target.
    """

    question: str
    label: bool
    positions: Callable[[], Positions]
    credits: Callable[[], dict[str, float]]
    probability: float = 0.5


class Groups:
    """The rows of a batch, by the example that each completes."""

    def __init__(self, images: list[list[GrpoExample]]):
        self.examples = list(dict.fromkeys(example for (example,) in images))
        self.of_row = [self.examples.index(example) for (example,) in images]


class GlocGrpoTrainer(LoopTrainer, GRPOTrainer):
    """The stock trainer drops inputs that it does not know, and would train without the record.

    The one thing that it carries beside each row, through sampling, policy and reference, is a list of images. So the
    dataset's prompts are keys into `examples`, and an example travels as its row's only image.

    TRL makes the advantages and the policy's loss. The passes through the model are made here, a group at a time.
    """

    def __init__(
        self, model: nn.Module, args: Any, examples: Sequence[GrpoExample], text: ResponseFormat, settings: Grpo
    ):
        if args.top_k or args.top_p < 1 or args.min_p or args.repetition_penalty != 1 or args.use_vllm:
            raise InputError("GRPO samples from the model's whole distribution. Only grpo.temperature changes it.")
        self.examples, self.text, self.settings = examples, text, settings
        self.encoded: dict[GrpoExample, torch.Tensor] = {}
        keys = Dataset.from_dict({"prompt": [str(index) for index in range(len(examples))]})
        # With a beta, TRL would load a whole second model from disk. A copy can share all that is frozen.
        beta, args.beta = args.beta, 0
        super().__init__(model, self.composed_reward, args, keys, processing_class=text.tokenizer)
        self.beta = args.beta = beta
        if beta:
            frozen = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
            self.ref_model = deepcopy(model, frozen).to(args.device).requires_grad_(False).eval()

    def composed_reward(self, prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        examples = [self.examples[int(key)] for key in prompts]
        return [
            total_reward(completion, example.label, example.credits(), self.settings)
            for completion, example in zip(completions, examples, strict=True)
        ]

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], list[list[GrpoExample]]]:
        examples = [self.examples[int(key)] for key in prompts]
        return [self.text.prompt(example.question) for example in examples], [[example] for example in examples]

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self.encoded.clear()
        batch = super()._generate_and_score_completions(inputs)
        self.whole_groups = split_tensor_dict(batch, self.args.steps_per_generation)
        return batch

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        """TRL shuffles the rows among the batches of a step, which would part those that share a record."""
        super()._prepare_inputs(generation_batch)
        return self.whole_groups[self._step % self.args.steps_per_generation]

    def _memory(self, model: GlocEhrForCausalLM, examples: list[GrpoExample]) -> EhrMemory:
        """A frozen encoder reads a record once for sampling, the reference and the policy."""
        records = [example.positions() for example in examples]
        ehr_inputs = pad_positions(records, self.args.device)
        if "encoder" in self.settings.train:
            return model.model.encode_records(**ehr_inputs)
        if not self.encoded.keys() >= set(examples):
            read = model.model.ehr_encoder(
                **{name: ehr_inputs[name] for name in ("ehr_attention_mask", *records[0].inputs)}
            )
            for example, record, states in zip(examples, records, read, strict=True):
                self.encoded[example] = states[: len(record)].detach()
        states = pad_sequence([self.encoded[example] for example in examples], batch_first=True)
        return model.model.encode_records(ehr_states=states, **ehr_inputs)

    def _generate_single_turn(self, prompt_ids: list, images: list, *_: Any) -> tuple[list[list[int]], None, None]:
        groups, limits = Groups(images), (self.max_completion_length, self.temperature)
        prompts = [self.text.prompt(example.question) for example in groups.examples]

        def sample(model: GlocEhrForCausalLM) -> list[list[int]]:
            memory = self._memory(model, groups.examples)
            with self.blocks_gathered():
                return sample_completions(model, self.text, prompts, memory, groups.of_row, *limits)

        with torch.no_grad():
            return self.as_one_pass(self.model, sample), None, None

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: torch.Tensor, mask: torch.Tensor, width: int, *_: Any, images: list, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor, None]:
        """For the reference or, where `batch_loss` gives its `Scores` as the model, for the policy."""
        if isinstance(model, Scores):
            return model.log_probs, model.entropies, None

        def score(model: GlocEhrForCausalLM, rows: slice) -> Scores:
            groups = Groups(images[rows])
            packed, places = self._pack(groups, _unpadded(input_ids[rows, -width:], mask[rows, -width:]))
            return packed.score(model, self._memory(model, groups.examples)).padded(places, width)

        size = self.args.per_device_train_batch_size
        batches = [slice(start, start + size) for start in range(0, len(images), size)]
        parts = self.as_one_pass(model, lambda bare: [score(bare, rows) for rows in batches])
        return torch.cat([part.log_probs for part in parts]), torch.cat([part.entropies for part in parts]), None

    def _pack(self, groups: Groups, completions: list[list[int]]) -> tuple[Packed, list[range]]:
        packed, prompts = Packed(len(groups.examples)), [self.text.prompt(e.question) for e in groups.examples]
        pairs = zip(groups.of_row, completions, strict=True)
        return packed, [packed.add(group, prompts[group], ids, self.temperature) for group, ids in pairs]

    def batch_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        """One pass gives the policy and both answers with the record, and a second that from the bullets alone."""
        text, settings, groups = self.text, self.settings, Groups(inputs["images"])
        completions = _unpadded(inputs["completion_ids"], inputs["completion_mask"])
        chains = [text.closed_chain(ids) for ids in completions]
        packed, places = self._pack(groups, completions)
        prompts = [text.prompt(example.question) for (example,) in inputs["images"]]

        def ask(responses: list[list[int]]) -> list[tuple[range, range]]:
            rows = zip(groups.of_row, prompts, responses, strict=True)
            return [packed.add_answers(group, prompt + response, text) for group, prompt, response in rows]

        asked = {"answer_loss": ask(chains)} if settings.answer_weight else {}
        asked |= {"replay_loss": ask([text.chain()] * len(chains))} if settings.replay_weight else {}
        scores = packed.score(model, self._memory(model, groups.examples))
        log_odds = {name: scores.log_odds(found) for name, found in asked.items()}
        if settings.sufficiency_weight:
            log_odds["sufficiency_loss"] = self._from_bullets_alone(model, groups, chains)

        loss = super().batch_loss(scores.padded(places, inputs["completion_ids"].shape[1]), inputs, *args, **kwargs)
        labels = loss.new_tensor([example.label for (example,) in inputs["images"]])
        kept = loss.new_tensor([example.probability for (example,) in inputs["images"]])
        for name, values in log_odds.items():
            part = binary_cross_entropy_with_logits(values, labels.lerp(kept, settings.soft_targets * (name in asked)))
            self._metrics["train"][name].append(self.accelerator.reduce(part.detach(), "mean").item())
            weight = getattr(settings, name.replace("loss", "weight"))
            loss = loss + weight * part / self.current_gradient_accumulation_steps
        return loss

    def _from_bullets_alone(self, model: GlocEhrForCausalLM, groups: Groups, chains: list[list[int]]) -> torch.Tensor:
        """The log-odds with no record. Any sequences can then share a row, so the rows are filled evenly."""
        text, packed = self.text, Packed(len(groups.examples))
        prefixes = [
            (*text.prompt(groups.examples[group].question, False), *text.chain(parse_response(chain).bullets))
            for group, chain in zip(groups.of_row, text.tokenizer.batch_decode(chains), strict=True)
        ]
        longest_first = sorted(dict.fromkeys(prefixes), key=len, reverse=True)
        found = {prefix: packed.add_answers(packed.emptiest_row(), prefix, text) for prefix in longest_first}
        return packed.score(model, None).log_odds([found[prefix] for prefix in prefixes])


def _unpadded(ids: torch.Tensor, mask: torch.Tensor) -> list[list[int]]:
    """Rows that were padded on the right."""
    return [row[:length] for row, length in zip(ids.tolist(), mask.sum(1).tolist(), strict=True)]
