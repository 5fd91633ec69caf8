"""Looking into a mixture of experts, growing one from a dense model, and pruning one."""
