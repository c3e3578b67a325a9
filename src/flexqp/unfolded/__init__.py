"""FlexQP's rounds as a JAX program, for training and for accelerators."""
