"""What runs in the ranks. Nothing else in `roundtrip` imports torch."""
