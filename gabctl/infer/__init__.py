"""Running a trained model: one engine that generates, the conversations built on it, and scoring."""
