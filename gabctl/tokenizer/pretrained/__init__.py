"""Open models' tokenizers: `tokenizer.json`, and the Jinja chat template that comes with it."""
