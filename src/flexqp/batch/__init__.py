"""Many problems at once: on threads, on a GPU, or through an executor."""
