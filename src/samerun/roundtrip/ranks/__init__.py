"""What runs in the ranks. Nothing else in the check imports torch."""
