from copy import deepcopy

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from modeling_tests import tiny
from transformers_gloc.models.answer_scoring import answer_log_odds
from transformers_gloc.models.ehr_positions import pad_positions
from transformers_gloc.models.modeling_ehr_memory import Selection
from transformers_gloc.training.tokenizer import train_tokenizer
from transformers_gloc.training.trainers.sft import GlocEhrSFTCollator, GlocEhrSFTConfig, GlocEhrSFTTrainer, TextExample


def plain_loss(model, text, examples, goal):
    """One example at a time, with a pass for each loss."""
    tokens, answers, positions = [], [], []
    for example in examples:
        memory = model.model.encode_records(Selection(soft=goal.soft_selection), **pad_positions([example.positions]))
        is_marked = torch.tensor([float(place in example.marked) for place in range(len(example.positions))])
        positions.append(binary_cross_entropy_with_logits(memory.selector_logits[0], is_marked, reduction="none"))
        target, answer = example.target(text), len(example.response)
        logits = model(torch.tensor([example.prompt + target]), ehr_memory=memory).logits[0]
        log_probs = logits[len(example.prompt) - 1 :].log_softmax(-1)
        tokens += [-log_probs[place, token] * (place != answer) for place, token in enumerate(target)]
        if (share := example.probability) is not None:
            yes, no = (log_probs[answer, text.encode(word)[0]] for word in ("Yes", "No"))
            direct = answer_log_odds(model, text, [example.prompt + text.chain()], memory)
            replay = binary_cross_entropy_with_logits(direct, torch.tensor([share]))
            answers.append(goal.replay_weight * replay - goal.answer_weight * (share * yes + (1 - share) * no))
    return sum(tokens) / len(tokens) + sum(answers) / len(examples) + goal.selector_weight * torch.cat(positions).mean()


@pytest.mark.parametrize(("probability", "answer_tokens"), [(None, 1), (0.3, 1), (0.8, 3)])
def test_one_packed_pass_gives_the_loss_and_gradients_of_plain_ones(processor, tmp_path, probability, answer_tokens):
    if answer_tokens > 1:
        processor = tiny.processor(train_tokenizer(["Sepsis"] * 2, 300))
    text, model = processor.format, tiny.model(processor)
    assert len(text.encode("Yes")) == answer_tokens
    model.model.ehr_encoder.requires_grad_(False)
    plain = deepcopy(model)
    records = [processor.positions(processor.cut(tiny.record(seed)).events) for seed in range(3)]
    examples = [
        TextExample(record, text.prompt("Q" * size), text.chain(["Gout"] * size, "So."), [size], probability)
        for size, record in enumerate(records, 1)
    ]
    weights = {"selector_weight": 0.7, "answer_weight": 2, "replay_weight": 3}
    goal = GlocEhrSFTConfig(tmp_path, bf16=False, trained_parts=None, soft_selection=True, **weights)
    trainer = GlocEhrSFTTrainer(model, goal, train_dataset=[{}], processing_class=processor)
    results = []
    for network, loss in (
        (model, trainer.compute_loss(model, GlocEhrSFTCollator(processor)(examples))),
        (plain, plain_loss(plain, text, examples, goal)),
    ):
        loss.backward()
        results.append((loss, {name: weight.grad for name, weight in network.named_parameters()}))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
