"""`export`: the compiled solver and one problem or controller, as a native object with a C header."""
