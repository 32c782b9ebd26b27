"""Where tensors enter: `capture_tensor` and `watch`."""
