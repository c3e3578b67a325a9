"""One module for each kind of measurement. A suite takes the `Options` and prints its tables."""
