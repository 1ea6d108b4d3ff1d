"""The fitted model, and deciding with it. Nothing here imports Lightning."""
