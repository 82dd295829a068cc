from modeling_tests import tiny
from transformers_gloc.training.examples.store import Case
from transformers_gloc.training.tokenizer import shared_text, train_tokenizer


def test_what_one_patients_notes_repeat_never_becomes_a_token():
    def stay(subject, course):
        return Case(0, subject, tiny.CUT, "train", 24, course=course)

    stays = [stay(subject, "Admitted with sepsis. Went home.") for subject in range(5)]
    stays += [stay(9, f"Seen by Zyxwvut on day {day}. Zyxwvut called. Zyxwvut called.") for day in range(9)]
    tokenizer = train_tokenizer(shared_text(stays, 5), 500, 5)
    assert len(tokenizer.tokenize("Admitted with sepsis")) == 1
    assert len(tokenizer.tokenize("Zyxwvut")) == len("Zyxwvut")
