"""What the families with independent weights share: bounds that are a sum over the weights."""
