"""A proximal primal-dual interior-point method."""
