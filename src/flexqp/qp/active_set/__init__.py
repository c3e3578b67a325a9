"""A dense dual active-set method with bounded multipliers."""
