"""The auxiliary problems for least violation and unboundedness, and the refinement of their certificates."""
