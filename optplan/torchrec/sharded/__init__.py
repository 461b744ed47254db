"""A TorchRec model on optplan's runtime."""
