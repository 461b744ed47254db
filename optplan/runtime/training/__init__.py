"""Makes tables train as PyTorch parameters do: by a torch optimizer, or by backward."""
