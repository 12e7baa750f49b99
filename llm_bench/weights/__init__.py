"""New weights for a live engine: LoRA adapters, a trainer, and a sender of whole checkpoints."""
