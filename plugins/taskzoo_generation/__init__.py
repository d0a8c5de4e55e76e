"""The generation task: causal language models that continue a text or a chat."""
