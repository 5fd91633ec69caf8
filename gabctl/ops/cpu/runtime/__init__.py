"""Running kernels: their arguments, the threads, working memory, and the link to MLX's autodiff."""
