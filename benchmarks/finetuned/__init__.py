"""Public backbones fine-tuned on photographs, with and without a backdoor: the models that users bring."""
