"""Finding each class's nearest reference, among features or among reads."""
