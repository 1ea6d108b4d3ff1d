"""The working parts of the controller."""
