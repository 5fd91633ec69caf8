"""Training, one way through.

1. Resolve the recipe. `job` takes a request and works out all that its `recipe` leaves to defaults, from the starting
   model, the data and the memory (`fit_to_memory`). That also settles the `parameters` to train. All that differs
   between kinds of run is in one of the `methods`.
2. Open the run. `session` locks the folder, checks the job against what it holds (`resuming`) and against the machine
   (`budget`), and loads the state on every worker (`distributed`).
3. Train. `loop` follows the `schedule`. Each `step` lowers one of the `objectives` with one of the `optimizers`, and
   `checkpoints` and `best_weights` save the result.
"""
