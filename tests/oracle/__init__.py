"""Plain Python as the oracle: ordinary code must do in a worker what it does in its own program."""
