"""How good a fitted model is: what to expect of it, how it does on test rows, and whether it still holds."""
