"""Records taps into CUDA graphs."""
