"""A model's answers to questions: asking, judging each one, and summing up where it goes wrong."""
