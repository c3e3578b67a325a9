"""The stages that decide a problem which the quick sequence of methods has left without a verified status.

Each stage solves auxiliary problems: one for the least violation of each priority level, one for a ray, and one for
the objective on the face of least violation, which is the feasible set if there is no conflict.
"""
