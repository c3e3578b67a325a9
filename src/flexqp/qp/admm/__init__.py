"""FlexQP: ADMM on the elastic problem, with parameters that a learned policy sets."""
