"""The generated problems and the training recipe of the bundled policy."""
