"""The key that was meant by one that is misspelt, misplaced or named as in another tool."""

import re
from difflib import get_close_matches

from gabctl.train.recipe.schema import KEYS

# As Transformers, PEFT, TRL, Axolotl, LLaMA-Factory, torchtune, litgpt, mlx-lm and nanoGPT name them.
_OTHER_NAMES = {
    "model.family": "model_type architecture arch",
    "model.vocab": "vocab_size n_vocab",
    "model.dim": "hidden_size hidden_dim d_model n_embd embed_dim width",
    "model.layers": "num_hidden_layers num_layers n_layer n_layers depth blocks",
    "model.heads": "num_attention_heads num_heads n_head n_heads",
    "model.kv_heads": "num_key_value_heads num_kv_heads n_kv_heads n_query_groups",
    "model.hidden": "intermediate_size moe_intermediate_size intermediate_dim ffn_dim d_ff",
    "model.experts": "num_experts num_local_experts n_expert",
    "model.experts_per_token": "num_experts_per_tok n_expert_per_token top_k",
    "model.context": "max_position_embeddings block_size context_length max_seq_length max_seq_len max_length seq_len"
    " sequence_len cutoff_len",
    "model.norm_epsilon": "rms_norm_eps norm_eps layer_norm_eps",
    "model.tied_embeddings": "tie_word_embeddings",
    "data.path": "data dataset datasets dataset_name data_dir data_path train_file",
    "train.from": "model base_model model_name model_name_or_path init_from checkpoint_dir pretrained",
    "train.steps": "max_steps num_steps iters max_iters iterations num_iterations",
    "train.tokens": "max_tokens total_tokens",
    "train.epochs": "num_train_epochs num_epochs max_epochs passes",
    "train.tokens_per_step": "batch_size batch global_batch_size total_batch_size gradient_accumulation_steps",
    "train.micro_tokens": "micro_batch_size device_batch_size per_device_train_batch_size",
    "train.precision": "dtype torch_dtype bf16 fp16 mixed_precision",
    "train.eval_every": "eval_steps eval_interval steps_per_eval",
    "train.eval_tokens": "eval_iters val_batches",
    "train.keep_best": "load_best_model_at_end early_stopping early_stopping_patience",
    "train.checkpoint_minutes": "save_steps save_every save_interval",
    "train.keep_checkpoints": "save_total_limit",
    "optimizer.name": "optimizer optim",
    "optimizer.lr": "learning_rate rate max_lr peak_lr",
    "optimizer.schedule": "lr_scheduler_type lr_scheduler lr_schedule scheduler",
    "optimizer.warmup": "warmup_ratio warmup_steps warmup_iters lr_warmup_steps num_warmup_steps",
    "optimizer.final_lr_fraction": "min_lr min_lr_rate min_lr_ratio final_lr",
    "optimizer.betas": "beta1 beta2 adam_beta1 adam_beta2",
    "optimizer.epsilon": "eps adam_epsilon",
    "optimizer.weight_decay": "wd decay",
    "optimizer.clip": "max_grad_norm grad_clip clip_grad_norm gradient_clipping max_norm",
    "routing.balance_loss": "router_aux_loss_coef aux_loss load_balancing_loss",
    "routing.z_loss": "router_z_loss_coef",
    "lora.rank": "r lora_r lora_rank",
    "lora.init_scale": "alpha lora_alpha scale",
    "lora.embedding": "modules_to_save",
}
_KEY_BY_NAME = {name: key for key, names in _OTHER_NAMES.items() for name in names.split()} | {
    key.split(".")[1]: key for key in KEYS
}


def meant_key(key: str) -> str | None:
    """Only the name counts: a right table would otherwise make any of its keys look close."""
    name = re.sub(r"[- ]", "_", key.split(".")[-1].lower())
    return next((_KEY_BY_NAME[match] for match in get_close_matches(name, _KEY_BY_NAME, 1, 0.8)), None)
