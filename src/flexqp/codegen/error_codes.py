"""The return codes of the exported C functions."""

ERROR_MESSAGES = {
    "OK": "no error",
    "NOT_INITIALIZED": "the workspace has not been initialised at this address",
    "NULL_ARGUMENT": "a required pointer is NULL",
    "NOT_FINITE": "an entry is NaN or infinite, but must be finite",
    "INVALID_BOUNDS": "a bound is NaN, or a pair of bounds admits no finite value",
    "NOT_POSITIVE": "a penalty, a priority or the iteration limit is not positive",
    "NOT_SYMMETRIC": "P is not symmetric",
    "NOT_CONVEX": "P has an eigenvalue of the wrong sign, so the problem is not convex",
    "OUTSIDE_PATTERN": "a matrix has a nonzero outside the sparsity pattern that was exported",
    "INVALID_INDEX": "there is no parameter with this index",
    "OUT_OF_MEMORY": "the workspace is exhausted, and must be initialised again",
    "INTERNAL_ERROR": "the solver needs code that was not exported; the workspace must be initialised again",
}
OK, NOT_INITIALIZED, NULL_ARGUMENT, NOT_FINITE, INVALID_BOUNDS, NOT_POSITIVE, NOT_SYMMETRIC = range(7)
NOT_CONVEX, OUTSIDE_PATTERN, INVALID_INDEX, OUT_OF_MEMORY, INTERNAL_ERROR = range(7, len(ERROR_MESSAGES))
