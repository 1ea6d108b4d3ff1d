"""What a case buys next, and the walk that follows that."""
