"""The indices of `Rollout.metrics`. Compiled modules import them, and must be importable without CasADi."""

# A plan meets the conditions if no barrier decays too fast and each negative one increases. It is safe if, in
# addition, none is negative. The last entries say that for each barrier.
MEETS_CONDITIONS, IS_SAFE, HAS_FINITE_STATES, VIOLATION, FIRST_BARRIER = range(5)
