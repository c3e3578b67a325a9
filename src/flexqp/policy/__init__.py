"""The policies that set ADMM's parameters: the learned networks and the hand-written rule."""
