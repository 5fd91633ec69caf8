"""The parts of `methods.grpo`, in the order of a step: `questions`, `sampling`, `rewards` and `rows`."""
