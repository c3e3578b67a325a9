"""Reconstructions of the solvers and the experiments of the Deep FlexQP paper."""
