"""What a case buys next and when it stops, and the calibration that makes a promise of that."""
