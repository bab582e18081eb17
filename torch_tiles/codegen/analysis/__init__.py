"""What is known of index tiles: their runs, divisors and bounds."""
