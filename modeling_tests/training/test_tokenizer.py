from transformers_gloc.training.tokenizer import shared_text, train_tokenizer


def test_what_one_patients_notes_repeat_never_becomes_a_token():
    notes = [(patient, "Admitted with sepsis. Went home.") for patient in range(5)]
    notes += [(9, f"Seen by Zyxwvut on day {day}. Zyxwvut called. Zyxwvut called.") for day in range(9)]
    tokenizer = train_tokenizer(shared_text(notes, 5), 500, 5)
    assert len(tokenizer.tokenize("Admitted with sepsis")) == 1
    assert len(tokenizer.tokenize("Zyxwvut")) == len("Zyxwvut")
