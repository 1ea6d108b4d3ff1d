"""What to buy: the next modality for a case, and the next labels for the model."""
