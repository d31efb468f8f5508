"""Gets a model's account of the conversation."""
