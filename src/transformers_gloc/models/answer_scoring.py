"""The log-odds of Yes against No at the answer tag."""

from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedModel

from .modeling_ehr_memory import EhrMemory
from .record_sharing import prefill
from .response_format import NO, YES, ResponseFormat


def yes_no_log_odds(
    model: PreTrainedModel, text: ResponseFormat, states_for: Callable[[tuple[int, ...]], torch.Tensor]
) -> torch.Tensor:
    """`(rows,)`: the mean token log-likelihood of Yes less that of No.

    `states_for(word)` gives the `(rows, len(word), hidden_size)` final hidden states that predict the word's tokens.
    The head runs in float32, because bfloat16 rounds a logit of 16 to a multiple of 0.125.
    """
    weight, words = model.lm_head.weight, (text.encode(YES), text.encode(NO))
    # Answers of one token each, as in most tokenizers, share their state and their softmax's denominator.
    is_short = len(words[0]) == len(words[1]) == 1
    states = [states_for(word).float() for word in words[: 1 if is_short else 2]]
    with torch.autocast(weight.device.type, enabled=False):
        if is_short:
            return states[0][:, 0] @ (weight[words[0][0]].float() - weight[words[1][0]].float())
        yes, no = (
            (state @ weight.float().T).log_softmax(-1)[:, range(len(word)), word].mean(-1)
            for state, word in zip(states, words, strict=True)
        )
        return yes - no


def answer_log_odds(
    model: PreTrainedModel, text: ResponseFormat, prefixes: Sequence[list[int]], memory: EhrMemory | None
) -> torch.Tensor:
    """`(rows,)`: the log-odds of Yes after `prefixes` that end in the answer tag."""

    def states_for(word: tuple[int, ...]) -> torch.Tensor:
        return prefill(model, text, [[*prefix, *word[:-1]] for prefix in prefixes], memory).states[:, -len(word) :]

    return yes_no_log_odds(model, text, states_for)


def direct_log_odds(
    model: PreTrainedModel, text: ResponseFormat, prompts: Sequence[list[int]], memory: EhrMemory
) -> torch.Tensor:
    """`(rows,)`: the log-odds of Yes straight after `prompts`, with no chain."""
    return answer_log_odds(model, text, [prompt + text.chain() for prompt in prompts], memory)
