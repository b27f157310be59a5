"""Tables as tasks: reading them, formulas, and the encoding of features and targets."""
