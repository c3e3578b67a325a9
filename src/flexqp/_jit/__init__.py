"""The interface to Numba: decorators, the disk cache, records and SIMD vectors."""
