"""Training, one way through.

1. `job` resolves a request: its `recipe`, its `datasets`, the `parameters` to train, and all that was left to defaults.
2. `session` opens the run: it checks the job against the folder (`resuming`) and the machine (`budget`).
3. `loop` trains: each `step` lowers one of the `objectives`, and `checkpoints` saves it.
"""
