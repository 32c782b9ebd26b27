"""What the `model` and `sampler` stages compute from a request's logprobs and fingerprint."""
